"""A job under Kueue."""

import random

import pytest

from elasticjob.api.job import QUEUE_LABEL, WORKER
from elasticjob.controller.planning.snapshot import Phase, Problem, Readiness
from tests.support.api import manifest
from tests.unit.controller.queueing.queue_scene import QueueScene

NO_KUEUE = Problem("QueueUnavailable", "The cluster has no workloads.")


def test_it_has_no_pod_until_its_minimum_is_admitted_and_says_why():
    scene = QueueScene(quota=1, activeDeadlineSeconds=100).wait(200)
    assert (scene.status.state, scene.pods, scene.status.start_time) == ("Queued", {}, None)
    assert (scene.condition("Admitted"), scene.condition("Stalled")[0]) == (("False", "Queued"), "False")
    assert scene.message("Running") == "The job waits in queue research for 2 nodes: No quota."
    assert [event.reason for event in scene.events] == ["Queued"]

    scene.quota = 2
    assert (scene.start_pods().status.state, scene.members) == ("Running", [0, 1])
    assert scene.condition("Degraded") == ("True", "WaitingForQuota")
    assert scene.minimum.readiness is Readiness.STARTED


def test_it_grows_into_free_quota_and_gives_it_back_by_a_prepared_change_once_the_pod_is_gone():
    scene = QueueScene(quota=3).start_pods()
    scene.quota = 9
    assert (scene.start_pods().take_steps(5, in_place=True).members, scene.held) == ([0, 1, 2, 3], 4)

    scene.quota = 2
    assert (scene.wait(3).members, scene.held) == ([0, 1], 4)
    assert (scene.verdicts[-2], scene.order.preparation) == ("QuotaReclaimed", 2)
    assert scene.let_pods_end().held == 2

    scene.quota = 4
    assert (scene.start_pods().members, scene.counters, scene.lost_its_state) == ([0, 1, 4, 5], (0, 0), False)


def test_an_evicted_minimum_stops_as_for_a_suspension_and_keeps_its_quota_until_all_have_saved():
    scene = QueueScene(quota=3).start_pods()
    scene.busy, scene.quota = {0, 1, 2}, 0
    assert (scene.wait(20).order.stop, scene.order.suspended, scene.held) == ("drain", True, 3)
    assert (scene.status.state, scene.condition("Suspended")) == ("Queued", ("True", "Queued"))
    assert "Preempted for another" in scene.message("Admitted")

    scene.busy = set()
    assert (scene.let_pods_end().let_pods_end().held, scene.pods, len(scene.workloads)) == (0, {}, 1)
    scene.quota = 3
    assert (scene.start_pods().members, scene.counters) == ([3, 4, 5], (0, 0))


def test_a_replacement_takes_the_lost_pods_quota_and_a_scale_down_frees_what_is_left_over():
    scene = QueueScene(quota=4).start_pods()
    before = sorted(worker.workload for worker in scene.status.workers)
    scene.vanish(0, 2)
    assert sorted(worker.workload for worker in scene.wait(15).start_pods().status.workers) == before
    scene.edit(min_nodes=1, replicas=1)
    assert (scene.let_pods_end().members, scene.held, len(scene.workloads)) == ([1], 1, 1)
    scene.edit(replicas=2)
    assert (len(scene.start_pods().members), scene.held) == (2, 2)


def test_a_raised_minimum_trains_on_while_it_has_the_quota_and_then_waits_without_any():
    scene = QueueScene(quota=3).start_pods()
    scene.edit(min_nodes=3)
    assert scene.wait(10).verdicts == [None]
    scene.quota = 2
    assert (scene.let_pods_end().let_pods_end().status.state, scene.held, scene.minimum.workers) == ("Queued", 0, 3)


def test_the_last_holder_keeps_reclaimed_quota_until_another_has_the_state_or_its_time_is_up():
    for joins in (True, False):
        scene = QueueScene(quota=2, minNodes=1, maxNodes=2).start_pods()
        scene.vanish(0)
        scene.wait(15).quota = 1
        assert scene.wait(30).members == [1]
        scene.start_pods() if joins else scene.wait(61)
        assert (scene.workers, scene.lost_its_state) == ([2], False)


def test_a_pod_that_has_not_joined_gives_its_quota_back_at_once_even_without_an_etcd():
    scene = QueueScene(quota=3).wait(3)
    scene.change(scene.etcd, phase=Phase.CREATING)
    scene.quota = 2
    assert scene.wait(1).workers == [0, 1]


def test_a_suspended_or_finished_job_holds_no_quota():
    scene = QueueScene(quota=4).start_pods()
    scene.edit(suspend=True)
    assert (scene.let_pods_end().let_pods_end().workloads, scene.condition("Admitted")) == ({}, None)
    scene.edit(suspend=False)
    for worker in scene.start_pods().members:
        scene.report(worker, "succeeded")
    assert (scene.wait(15).let_pods_end().status.state, scene.held) == ("Succeeded", 0)
    assert [workload.is_finished for workload in scene.workloads.values()] == [True]


def test_its_label_moves_it_while_it_waits_and_does_nothing_while_it_runs():
    scene = QueueScene(quota=0).wait(2)
    scene.label("another")
    assert (scene.wait(2).status.queue.name, list(scene.workloads)) == ("another", [scene.status.queue.workload])
    scene.quota = 2
    scene.start_pods().label(None)
    assert (scene.wait(10).workers, scene.held) == ([0, 1], 2)

    unqueued = QueueScene(quota=0)
    unqueued.label(None)
    unqueued.start_pods().label("research")
    assert (unqueued.wait(10).status.state, unqueued.workloads) == ("Running", {})


def test_a_deleted_workload_stops_the_job_and_is_made_again():
    scene = QueueScene(quota=2, maxNodes=2).start_pods()
    scene.workloads.clear()
    assert scene.wait().status.state == "Queued"
    assert scene.let_pods_end().start_pods().members == [2, 3]


@pytest.mark.parametrize(("on_pods", "state"), [({}, "Queued"), ({QUEUE_LABEL: "research"}, "Pending")])
def test_without_kueue_it_is_stalled_unless_its_pods_have_the_label_too(on_pods, state):
    scene = QueueScene(quota=9, template=manifest()["spec"]["template"] | {"metadata": {"labels": on_pods}})
    scene.unavailable = NO_KUEUE
    assert (scene.wait(5).status.state, bool(scene.pods)) == (state, bool(on_pods))
    assert (scene.condition("Stalled") == ("True", "QueueUnavailable")) != bool(on_pods)


def test_a_mistake_in_the_command_fails_it_before_its_turn():
    scene = QueueScene(quota=0, container={"command": ["deepspeed", "train.py"]}).wait(2)
    assert (scene.condition("Failed"), scene.workloads) == (("True", "UnsupportedLauncher"), {})


def test_a_large_job_has_only_so_many_requests_waiting():
    assert len(QueueScene(quota=50, maxNodes=2000).wait(5).workloads) == 1 + 48 + 32


@pytest.mark.parametrize("seed", range(20))
def test_no_pod_ever_runs_on_quota_that_was_given_back_and_the_job_ends_up_with_what_it_can_have(seed):
    chance = random.Random(seed)
    scene = QueueScene(quota=3, maxNodes=5, heartbeatTimeoutSeconds=3)

    def tick():
        for name, pod in list(scene.pods.items()):
            worker = int(name.rpartition("-")[2]) if pod.role == WORKER else name
            if pod.deleting and (chance.random() < 0.3 or pod.grace_left <= 0):
                scene.vanish(worker)
            elif pod.phase is Phase.UNSCHEDULED and not pod.deleting and chance.random() < 0.5:
                scene.join(worker)
        scene.wait()
        assert all(scene.workloads[pod.workload].holds_quota for pod in scene.pods.values())
        assert len(scene.status.staying_workers) <= scene.held

    for _ in range(300):
        match chance.choice(["quota", "scale", "minimum", "suspend", "lose", *[None] * 40]):
            case "quota":
                scene.quota = chance.randint(0, 6)
            case "scale":
                scene.edit(replicas=chance.randint(3, 5))
            case "minimum":
                scene.edit(min_nodes=chance.randint(1, 3))
            case "suspend":
                scene.edit(suspend=chance.random() < 0.3)
            case "lose" if scene.members and scene.name(scene.members[0]) in scene.pods:
                scene.vanish(scene.members[0])
        tick()
    scene.quota = 4
    scene.edit(suspend=False, replicas=5)
    for _ in range(300):
        tick()
    assert (scene.status.nodes, scene.held, scene.status.failures) == (4, 4, 0)
