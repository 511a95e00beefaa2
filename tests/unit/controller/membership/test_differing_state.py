"""While a part of the state differs between ranks, the job makes no change that can be put off."""

import pytest

from tests.unit.controller.membership.test_changes import preparing_a_growth, training
from tests.unit.controller.progress.test_slow_ranks import REPLACE, run


def differing(scene, parts=("state.best",)):
    for worker in scene.members:
        scene.update(worker, differing_parts=parts)
    return scene


def test_a_newcomer_waits_until_the_state_no_longer_differs():
    scene = differing(training(0, 1))
    scene.join(2)
    assert (scene.take_steps(30, in_place=True).verdicts, scene.status.next_round) == ([None], None)
    assert differing(scene, ()).wait(3).members == [0, 1, 2]


def test_no_pod_is_made_that_could_not_join():
    scene = differing(training(0, 1, replicas=2))
    scene.edit(replicas=3)
    assert scene.take_steps(5, in_place=True).workers == [0, 1]
    assert differing(scene, ()).wait(1).workers == [0, 1, 2]


def test_a_growth_that_is_being_prepared_is_called_off():
    scene = differing(preparing_a_growth()).wait(1)
    scene.busy.clear()
    assert (scene.wait(5).verdicts, scene.next_order) == ([None], None)


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_scale_down_waits_too(has_begun):
    scene = training(0, 1, 2)
    scene.busy.add(0)
    scene.edit(replicas=2)
    differing(scene.wait(2) if has_begun else scene).wait(1).busy.clear()
    assert (scene.take_steps(30, in_place=True).verdicts, scene.workers) == ([None], [0, 1, 2])
    assert differing(scene, ()).wait(3).members == [0, 1]


def test_a_deleted_member_leaves_at_once_so_that_it_has_time_to_save():
    scene = differing(training(0, 1, 2))
    scene.delete(2)
    assert (scene.wait(3).members, scene.verdicts) == ([0, 1], ["PodLost", None])


def test_a_slow_node_is_not_swapped():
    scene = run(differing(training(0, 1, 2, failurePolicy=REPLACE)), 120, 50, 100, 50)
    assert (scene.verdicts, scene.workers, scene.status.avoided_nodes) == ([None], [0, 1, 2], [])


def test_a_tainted_machine_is_not_left_until_the_pod_is_evicted():
    scene = differing(training(0, 1, 2))
    scene.change(1, reason_to_leave="it is tainted")
    assert not scene.take_steps(30, in_place=True).pods[scene.name(1)].deleting


def test_a_round_that_is_formed_anew_takes_in_no_newcomer():
    scene = differing(training(0, 1))
    scene.join(2)
    scene.wait(2).report(0, "failed", 1, "ValueError: bad batch")
    assert (scene.wait(60).members, scene.status.round) == ([0, 1], 2)
