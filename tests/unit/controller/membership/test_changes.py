"""Planned changes that are prepared while the job trains, swaps, and spares."""

import pytest

from elasticjob.controller.planning.snapshot import Problem
from tests.support.managed_scene import ManagedScene

NO_ROOM = Problem("Unschedulable", "0/3 nodes are available", needs_a_person=False)


def training(*workers, **options):
    return ManagedScene(**{"library": True} | options).train(*workers).take_steps(2, in_place=True)


def stops(scene):
    return [order.stop for order in scene.orders if order.stop]


def preparing_a_growth():
    scene = training(0, 1)
    scene.busy.add(2)
    scene.join(2)
    return scene.wait(2)


def test_a_growth_is_announced_and_the_round_trains_on_until_all_have_prepared():
    scene = preparing_a_growth()
    coming = scene.status.next_round
    assert (coming.round, coming.cause, coming.members) == (2, "NodeJoined", [scene.name(n) for n in range(3)])
    assert (scene.take_steps(60, in_place=True).verdicts, scene.status.nodes, scene.condition("Running")[0]) == (
        [None],
        2,
        "True",
    )
    port = scene.next_order.port
    scene.busy.clear()
    assert (scene.wait(1).members, scene.verdicts, stops(scene)) == ([0, 1, 2], ["NodeJoined", None], [])
    assert (scene.order.port, scene.order.preparation, scene.status.history[-1].preparation) == (port, 1, 1)
    assert scene.status.next_round is None


def test_a_leaver_keeps_its_pod_until_the_switch():
    scene = training(0, 1, 2)
    scene.busy.add(0)
    scene.edit(replicas=2)
    assert (scene.wait(5).status.workers[2].leaving.verdict, scene.status.replicas) == ("ScaledDown", 2)
    assert not scene.pods[scene.name(2)].deleting
    scene.busy.clear()
    assert (scene.wait(1).workers, scene.verdicts, stops(scene)) == ([0, 1], ["ScaledDown", None], [])
    assert scene.pods[scene.name(2)].deleting


@pytest.mark.parametrize(("trouble", "seconds"), [("declining", 2), ("busy", 302)])
def test_a_preparation_that_fails_or_takes_too_long_gives_way_to_a_stop(trouble, seconds):
    scene = training(0, 1)
    getattr(scene, trouble).add(2)
    scene.join(2)
    assert scene.take_steps(seconds - 2, in_place=True).verdicts == [None]
    scene.wait(3)
    assert (scene.members, stops(scene), scene.counters) == ([0, 1, 2], ["drain"], (0, 0))
    assert scene.status.history[-1].preparation is None


def test_a_script_that_restarts_is_stopped_with_no_preparation():
    scene = ManagedScene().train(0, 1)
    scene.join(2)
    assert (scene.wait(2).members, stops(scene), scene.status.preparations) == ([0, 1, 2], ["drain"], None)


def test_a_change_that_is_called_off_leaves_no_trace_on_the_round():
    scene = preparing_a_growth()
    scene.edit(replicas=2)
    assert (scene.wait(2).status.next_round, scene.next_order, scene.verdicts) == (None, None, [None])
    assert [scene.agents[worker].prepared for worker in (0, 1)] == [0, 0]


def test_a_change_that_is_overtaken_is_prepared_anew():
    scene = preparing_a_growth()
    scene.delete(1)
    scene.wait(1).busy.clear()
    assert (scene.wait(2).members, scene.order.preparation, stops(scene)) == ([0, 2], 2, [])


def test_a_member_that_is_lost_meanwhile_calls_the_change_off():
    scene = preparing_a_growth()
    scene.silent.add(1)
    assert (scene.wait(4).members, scene.next_order, stops(scene)) == ([0, 2], None, ["abort"])


def test_a_newcomer_that_is_lost_meanwhile_disturbs_nothing():
    scene = preparing_a_growth()
    scene.silent.add(2)
    assert (scene.wait(12).verdicts, scene.next_order, stops(scene)) == ([None], None, [])


@pytest.mark.parametrize("fault", ["restart_operator", "empty_etcd"])
@pytest.mark.parametrize("ticks", range(4))
def test_the_operator_and_etcd_can_be_lost_at_any_stage(fault, ticks):
    scene = training(0, 1)
    scene.join(2)
    getattr(scene.wait(ticks / 2), fault)()
    assert (scene.wait(15).members, scene.counters, scene.verdicts) == ([0, 1, 2], (0, 0), ["NodeJoined", None])
    assert all(agent.running and agent.round == 2 for agent in scene.agents.values())


def test_a_deleted_member_trains_on_until_its_replacement_is_ready_and_the_job_changes_once():
    scene = training(0, 1, 2)
    scene.delete(0)
    assert (scene.take_steps(30, in_place=True).workers, scene.status.nodes, scene.next_order.members) == (
        [0, 1, 2, 3],
        3,
        (),
    )
    scene.join(3)
    assert (scene.wait(2).members, scene.verdicts, stops(scene)) == ([1, 2, 3], ["PodLost", None], [])
    assert [event.reason for event in scene.events].count("PodLost") == 1


@pytest.mark.parametrize(("grace", "problem", "seconds"), [(90, None, 47), (90, NO_ROOM, 3), (12, None, 8)])
def test_it_waits_for_half_its_grace_period_at_most_and_only_if_there_is_room(grace, problem, seconds):
    scene = training(0, 1, 2)
    scene.delete(0, grace)
    scene.wait(1).change(3, problem=problem)
    assert (scene.take_steps(seconds - 1, in_place=True).members, scene.counters) == ([1, 2], (0, 0))


def test_a_short_grace_period_and_the_last_holder_stop_at_once():
    scene = training(0, 1, 2)
    scene.delete(0, grace=3)
    assert stops(scene.wait()) == ["drain"]
    scene = training(0, minNodes=1, maxNodes=1)
    scene.delete(0)
    assert stops(scene.wait()) == ["drain"]


@pytest.mark.parametrize(("grace", "nodes"), [(90, [3, 2, 3]), (200, [3, 3])])
def test_a_script_that_restarts_waits_only_with_time_beyond_what_its_checkpoint_may_take(grace, nodes):
    scene = ManagedScene().train(0, 1, 2).take_steps(2)
    scene.delete(0, grace)
    scene.wait(20).join(3)
    assert [entry.nodes for entry in scene.wait(3).status.history] == nodes


def test_a_spare_takes_a_lost_nodes_place_in_the_very_next_round_and_is_replaced():
    scene = training(0, 1, 2, 3, spares=1)
    assert (scene.members, scene.status.replicas, scene.condition("Degraded")[0]) == ([0, 1, 2], 3, "False")
    scene.silent.add(1)
    assert (scene.wait(3).members, [entry.nodes for entry in scene.status.history]) == ([0, 2, 3], [3, 3])
    scene.wait(10).join(4)
    assert (scene.wait(30).workers, len(scene.status.history)) == ([0, 2, 3, 4], 2)


def test_a_job_does_not_wait_for_its_spares_and_loses_them_first():
    scene = ManagedScene(library=True, spares=2, scheduling={"surplusPriorityClassName": "low"}).wait(1)
    scene.join(0, 1, 2)
    assert scene.wait(1).members == [0, 1, 2]
    assert [bool(worker.surplus) for worker in scene.status.workers] == [False, False, True, True, True]
    scene.edit(spares=None)
    assert (scene.wait(2).workers, scene.verdicts) == ([0, 1, 2], [None])


def test_a_pod_that_is_deleted_to_end_a_hang_is_not_waited_for():
    scene = training(0, 1, 2).take_steps(20, in_place=True).wait(60)
    scene.delete(1)
    assert (scene.wait(1).members, stops(scene)) == ([0, 2], ["drain"])


def test_a_leaver_stays_after_all_if_the_other_holder_is_lost():
    scene = training(0, 1, minNodes=1, maxNodes=2)
    scene.busy.add(0)
    scene.edit(replicas=1)
    scene.wait(1).vanish(0)
    assert (scene.wait(15).members, scene.workers, scene.lost_its_state) == ([1], [1], False)


def test_a_crash_while_a_leaver_waits_is_counted():
    scene = training(0, 1, 2)
    scene.busy.add(0)
    scene.edit(replicas=2)
    scene.wait(1).report(1, "failed", 137)
    assert (scene.wait(5).counters, scene.verdicts[0], scene.members) == ((1, 0), "WorkerFailed", [0, 1])


def test_a_member_that_has_become_a_spare_is_no_holder_once_the_others_have_stepped():
    scene = training(0, 1, 2, 3, spares=1)
    scene.edit(replicas=2)
    assert (scene.wait(2).take_steps(5, in_place=True).members, scene.workers) == ([0, 1], [0, 1, 2])
    scene.delete(0)
    scene.delete(1)
    assert stops(scene.wait()) == ["drain"]


@pytest.mark.parametrize(("finishing", "expected"), [([0], ["drain"]), ([0, 1, 2], [])])
def test_a_deleted_member_is_let_finish_only_if_it_is_past_training(finishing, expected):
    scene = training(0, 1, 2)
    scene.delete(1)
    scene.wait(1)
    for worker in finishing:
        scene.update(worker, finishing=True)
    assert stops(scene.wait(5)) == expected


def test_a_switch_that_etcd_loses_half_way_is_made_again_after_a_stop():
    scene = preparing_a_growth()
    scene.busy.clear()
    scene.wait().silent.add(2)
    scene.wait().empty_etcd()
    scene.update(2, prepared=0)
    scene.silent.clear()
    assert (scene.wait(15).members, scene.verdicts, scene.counters) == ([0, 1, 2], [*["NodeJoined"] * 2, None], (0, 0))
