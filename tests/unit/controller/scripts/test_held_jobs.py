"""Jobs that turn out to use a framework, or to need their full size, with all else that decides a job's size."""

import pytest

from elasticjob.api import validation
from elasticjob.controller.planning.children import Child, Kind
from elasticjob.controller.planning.decision import Create
from elasticjob.controller.planning.snapshot import PodGroup, Problem
from tests.support.managed_scene import ManagedScene
from tests.unit.controller.queueing.queue_scene import QueueScene

NO_ROOM = Problem("Unschedulable", "0/3 nodes are available", needs_a_person=False)


def exits(scene, cause):
    scene.report(scene.members[0], "failed", 1, "Traceback\nelasticjob.UnsupportedScript: Why.", cause)
    return scene.wait(2)


def start_new_pods(scene):
    scene.wait(2).join(*(worker for worker in scene.workers if worker not in scene.agents))
    return scene.wait(12)


def sizes(scene):
    return [entry.nodes for entry in scene.status.history]


def test_a_held_job_asks_for_its_full_size_and_keeps_its_spares_whatever_replicas_says():
    scene = exits(ManagedScene(maxNodes=4, replicas=2, spares=1).train(0, 1, 2), "unsupported")
    assert (scene.status.state, scene.workers, scene.counters) == ("Recovering", [0, 1, 2, 3, 4], (0, 0))
    start_new_pods(scene).vanish(0)
    scene.edit(replicas=3)
    assert (sizes(scene.wait(15)), scene.members) == ([2, 4, 4], [1, 2, 3, 4])


def test_the_full_size_is_one_of_the_allowed_ones():
    scene = exits(ManagedScene(maxNodes=5, allowedNodes=[2, 4]).train(0, 1), "unsupported")
    assert (sizes(start_new_pods(scene)), scene.status.full_nodes) == ([2, 4], 4)


@pytest.mark.parametrize("trouble", ["a new operator", "a lost etcd", "a suspension"])
def test_a_job_stays_held_through(trouble):
    scene = exits(ManagedScene().train(0, 1), "unsupported")
    if trouble == "a new operator":
        scene.reconcile_without_etcd()
    elif trouble == "a lost etcd":
        scene.vanish(scene.etcd)
    else:
        scene.edit(suspend=True)
        scene.wait().vanish(0, 1, 2)
        scene.wait(15).edit(suspend=False)
        scene.wait(2).join(3, 4)
    assert sizes(scene.wait(20)) == [2]
    assert (sizes(start_new_pods(scene)), scene.order.mode, scene.order.full_nodes) == ([2, 3], "Held", 3)


def test_a_gang_scheduler_and_the_gang_timeout_take_the_full_size_for_the_minimum():
    scene = ManagedScene(scheduling={"podGroup": "Volcano", "gangTimeoutSeconds": 20})
    scene.pod_groups = {"group": PodGroup(2, validation.revision(scene.job.spec))}
    exits(scene.train(0, 1), "unsupported").change(2, problem=NO_ROOM)
    assert Create(Child(Kind.POD_GROUP, scene.job.child_name("gang"), 3)) in scene.actions
    assert scene.wait(22).workers == []


def test_a_held_job_without_the_quota_for_its_full_size_gives_back_what_it_has():
    scene = exits(QueueScene(quota=3).start_pods(), "unsupported").let_pods_end().let_pods_end()
    assert (scene.status.state, scene.status.queue.nodes, scene.held) == ("Queued", 4, 0)
    scene.quota = 4
    assert sizes(scene.start_pods()) == [3, 4]


def test_a_job_that_is_held_above_its_maximum_says_so_and_is_not_queued_again_and_again():
    scene = QueueScene(quota=4).start_pods()
    scene.update(0, same_run=True)
    scene.edit(max_nodes=3)
    exits(scene.let_pods_end(), "unsupported").let_pods_end().let_pods_end()
    times = scene.status.times_queued, scene.status.pods_named
    scene.let_pods_end().let_pods_end()
    assert (scene.status.times_queued, scene.status.pods_named) == times
    assert scene.condition("Stalled") == ("True", "Held")


def test_no_round_is_larger_than_the_full_size_from_the_pass_in_which_the_framework_is_found():
    scene = ManagedScene(maxNodes=2).train(0, 1)
    scene.edit(max_nodes=3)
    scene.busy.add(0)
    start_new_pods(scene).update(1, same_run=True)
    scene.report(0, "stopped")
    assert (sizes(scene.wait(2)), scene.order.mode) == ([2, 2], "SameRun")


@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("first", [None, "framework_found"])
def test_a_script_that_must_load_at_the_full_size_waits_for_that_and_is_resized_afterwards(first, earlier_steps):
    scene = ManagedScene().train(0, 1).take_steps(earlier_steps)
    exits(exits(scene, first) if first else scene, "needs_full_size")
    assert (scene.wait(5).status.state, scene.condition("Resizable")) == ("Recovering", ("False", "LoadsAtFullSize"))
    start_new_pods(scene).take_steps(2).delete(2)
    assert (sizes(scene.wait(3))[-2:], scene.condition("Resizable")) == ([3, 2], ("True", "SameRun"))


@pytest.mark.parametrize("cause", ["framework_found", "needs_full_size"])
def test_a_script_that_asks_for_a_new_start_every_time_runs_out_of_retries(cause):
    scene = ManagedScene(failurePolicy={"backoffLimit": 0}, resizePolicy="InPlace").train(0, 1, 2)
    for _ in range(2):
        exits(scene, cause)
    assert scene.status.state == "Failed"


@pytest.mark.parametrize("cause", ["framework_found", "needs_full_size", "unsupported"])
def test_a_job_without_a_mode_never_gets_one(cause):
    scene = ManagedScene().train(0, 1)
    scene.status.resize_mode = scene.status.full_nodes = None  # as the last release has left it
    scene.update(0, same_run=True)
    assert (exits(scene, cause).status.resize_mode, scene.status.condition("Resizable")) == (None, None)
