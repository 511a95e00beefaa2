"""How long a round that was stopped waits for holders that are still in the script's own code."""

import pytest

from elasticjob.controller.planning.view import Outage
from elasticjob.protocol.records import Place
from tests.support.managed_scene import ManagedScene
from tests.unit.controller.queueing.queue_scene import QueueScene


def after_a_loss(*in_script, **spec):
    scene = ManagedScene(library=True, checkpointGraceSeconds=20, **spec).train(0, 1, 2)
    scene.in_script.update(in_script)
    scene.silent.add(2)
    assert scene.wait(2).order.stop == "abort"
    return scene


def deleted(scene):
    return [worker for worker in scene.agents if scene.pods[scene.name(worker)].deleting]


def test_the_last_holders_are_waited_for_and_each_has_the_grace_period_after_the_first():
    scene = after_a_loss(0, 1)
    assert scene.wait(100).order.stop == "abort"
    assert f"Waiting for the script in pod {scene.name(0)}" in scene.message("Running")
    scene.in_script.remove(1)
    assert scene.wait(15).order.stop == "abort"
    scene.in_script.clear()
    assert (scene.wait(1).members, scene.lost_its_state) == ([0, 1], False)


def test_a_busy_holder_has_only_the_grace_period_if_another_has_the_state():
    scene = after_a_loss(0)
    assert scene.wait(18).status.round == 1
    assert (scene.wait(5).members, scene.lost_its_state, scene.counters[0]) == ([0, 1], False, 0)


def test_another_nodes_shards_do_not_stand_in_for_its_own():
    scene = after_a_loss(0)
    scene.update(1, state_is_sharded=True)
    assert scene.wait(100).order.stop == "abort"


@pytest.mark.parametrize(("policy", "limit"), [({}, 600), ({"progressTimeoutSeconds": 60}, 60)])
def test_a_job_whose_last_holders_are_stuck_recovers(policy, limit):
    scene = after_a_loss(0, 1, failurePolicy=policy)
    assert scene.wait(limit - 5).status.round == 1
    assert (scene.wait(10).status.round, scene.members) == (2, [0, 1])
    (event,) = (event for event in scene.events if event.reason == "Hung")
    assert "may be lost" in event.message


def test_a_holder_that_shows_signs_of_work_is_not_stuck():
    scene = after_a_loss(0, 1)
    scene.tell(0, places=(Place(0, "working", where="reading batches"),))
    assert scene.wait(650).status.round == 1
    scene.tell(0, places=(Place(0, "stuck"),))
    assert scene.wait(2).status.round == 2


def test_a_suspension_deletes_the_pods_only_when_a_holder_has_paused():
    scene = ManagedScene(library=True).train(0, 1, 2)
    scene.in_script.update((0, 1, 2))
    scene.edit(suspend=True)
    assert (deleted(scene.wait(100)), scene.order.stop) == ([], "drain")
    scene.in_script.remove(1)
    assert deleted(scene.wait()) == [0, 1, 2]


def test_an_edit_and_a_resumption_do_not_end_that_wait():
    scene = ManagedScene(library=True).train(0, 1, 2)
    scene.in_script.update((0, 1, 2))
    scene.edit(suspend=True)
    scene.wait(2).edit(suspend=False, procs_per_node=2)
    assert (deleted(scene.wait(100)), scene.workers) == ([], [])
    scene.in_script.clear()
    assert deleted(scene.wait()) == [0, 1, 2]
    scene.vanish(0, 1, 2)
    assert scene.wait(15).workers == [3, 4, 5]


@pytest.mark.parametrize(("seconds", "expected"), [(1, []), (10, [0, 1, 2])])
def test_only_a_long_outage_of_etcd_ends_it(seconds, expected):
    scene = ManagedScene(library=True).train(0, 1, 2)
    scene.in_script.update((0, 1, 2))
    scene.edit(suspend=True)
    scene.wait(2).outage = Outage("Unreachable", "no answer", age=seconds)
    assert deleted(scene.wait()) == expected


def test_a_queue_that_wants_its_quota_back_waits_only_for_the_grace_period():
    scene = QueueScene(quota=2, checkpointGraceSeconds=20).start_pods()
    scene.in_script.update((0, 1))
    scene.evict(scene.minimum.name)
    assert deleted(scene.wait(18)) == []
    assert deleted(scene.wait(4)) == [0, 1]


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_job_that_was_suspended_in_its_queue_waits_for_its_holders_until_their_quota_is_wanted_back(is_resumed):
    scene = QueueScene(quota=2, checkpointGraceSeconds=20).start_pods()
    workload = scene.minimum.name
    scene.in_script.update((0, 1))
    scene.edit(suspend=True)
    scene.wait(2).edit(suspend=not is_resumed)
    assert (deleted(scene.wait(60)), scene.status.is_queued) == ([], is_resumed)
    scene.evict(workload)
    assert deleted(scene.wait(18)) == []
    assert deleted(scene.wait(4)) == [0, 1]


def test_a_suspension_waits_for_holders_that_have_yet_to_report_their_switch_to_a_prepared_round():
    scene = ManagedScene(library=True).train(0, 1, 2)
    scene.in_script.update((0, 1, 2))
    scene.edit(replicas=2)
    assert (scene.wait(1).status.round, scene.agents[0].round, deleted(scene)) == (2, 1, [2])
    scene.silent.update((0, 1))
    scene.edit(suspend=True)
    assert deleted(scene.wait()) == [2]
    scene.silent.clear()
    scene.in_script.clear()
    assert deleted(scene.wait(1)) == [0, 1, 2]
