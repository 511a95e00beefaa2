"""Members that their peers can't reach, and links that break."""

import pytest

from elasticjob.controller.planning.decision import Delete
from elasticjob.controller.planning.snapshot import Problem
from tests.support.managed_scene import BROKEN_CONNECTION, ManagedScene

NOTHING_COUNTED = (0, 0)


def training(nodes, **options):
    return ManagedScene(minNodes=1, maxNodes=nodes, **{"library": True} | options).train(*range(nodes))


@pytest.mark.parametrize(("nodes", "victim"), [(2, 0), (2, 1), (3, 0), (5, 2)])
def test_a_silent_member_is_set_aside_at_once_and_evicted_only_when_its_heartbeat_expires(nodes, victim):
    scene, others = training(nodes), [worker for worker in range(nodes) if worker != victim]
    scene.silent.add(victim)
    assert (scene.wait(2).members, scene.verdicts) == (others, ["NodeSetAside", None])
    assert scene.condition("Degraded") == ("True", "NodeSetAside")
    assert not scene.wait(7.5).pods[scene.name(victim)].deleting
    assert (scene.wait(1).counters, scene.verdicts) == ((0, 1), ["NodeSetAside", None])
    assert scene.pods[scene.name(victim)].deleting


def test_it_rejoins_if_it_answers_again():
    scene = training(3)
    scene.silent.add(0)
    scene.wait(4).silent.clear()
    assert (scene.wait(3).members, scene.counters) == ([1, 2, 0], NOTHING_COUNTED)
    assert scene.verdicts == ["NodeSetAside", "NodeJoined", None]


def test_a_job_that_restarts_waits_for_the_heartbeat():
    scene = training(3, library=False)
    scene.silent.add(0)
    assert scene.wait(9.5).verdicts == [None]
    assert scene.wait(1).verdicts == ["NodeEvicted", None]


def test_two_of_three_that_go_silent_together_leave_the_one_that_is_alive():
    scene = training(3)
    scene.silent.update((0, 1))
    assert (scene.wait(5).members, scene.workers) == ([2], [0, 1, 2])


def test_a_container_that_turns_out_to_have_been_killed_is_still_counted_and_holds_nobody_up():
    scene = training(3)
    for failures, victim in enumerate((2, 3, 4), start=1):
        scene.silent.add(victim)
        number = scene.wait(2).status.round
        scene.exit(victim, 137)
        assert (scene.wait(1).counters, scene.members, scene.status.round) == ((failures, 0), [0, 1], number)
        scene.wait(11).join(victim + 1)
        scene.wait(2).take_steps(1, in_place=True)


@pytest.mark.parametrize("library", [True, False])
def test_a_pod_that_dies_as_it_leaves_is_not_waited_for(library):
    scene = training(3, library=library)
    scene.vanish(2)
    assert (scene.wait(2).members, scene.verdicts) == ([0, 1], ["PodLost", None])


def test_no_round_forms_without_the_state_while_its_only_holder_may_come_back():
    scene = training(2)
    scene.update(1, state_step=None)  # it is dirty
    scene.silent.add(0)
    assert scene.wait(5).status.open_round is None
    scene.silent.clear()
    assert (scene.wait(2).members, scene.lost_its_state) == ([1, 0], False)


@pytest.mark.parametrize("library", [True, False])
@pytest.mark.parametrize(("nodes", "link"), [(2, (0, 1)), (3, (0, 1)), (5, (1, 3))])
def test_one_end_of_a_broken_link_is_replaced_for_free_and_the_status_names_both(library, nodes, link):
    scene, others = training(nodes, library=library), [worker for worker in range(nodes) if worker != link[1]]
    scene.broken.add(link)
    assert scene.wait(2.5 if library else 5).members == others
    assert (scene.wait(12).workers, scene.counters) == ([*others, nodes], NOTHING_COUNTED)
    for end in link:
        assert f"{scene.name(end)} on node{end}" in scene.status.history[0].detail
        assert scene.name(end) in next(event.message for event in scene.events if event.reason == "LinkBroken")


def test_a_member_that_has_lost_all_its_peers_is_the_one_to_go():
    scene = training(4)
    scene.broken.update((0, peer) for peer in (1, 2, 3))
    assert scene.wait(15).workers == [1, 2, 3, 4]


def test_a_link_that_is_mended_in_time_costs_no_pod():
    scene = training(3)
    scene.broken.add((0, 1))
    scene.wait(6).broken.clear()
    assert (scene.wait(20).members, scene.workers) == ([0, 2, 1], [0, 1, 2])


def test_a_job_that_restarts_keeps_its_pods_for_as_long_as_it_steps():
    scene = training(3, library=False)
    scene.broken.add((0, 1))
    for step in range(1, 30):
        scene.step(step)
        assert scene.wait(1).verdicts == [None]


def test_the_last_holder_stays_and_the_other_end_of_its_link_goes():
    scene = training(2)
    scene.update(0, state_step=None)
    scene.broken.add((0, 1))
    assert (scene.wait(20).members, scene.workers, scene.lost_its_state) == ([1], [1, 2], False)


def test_a_newcomer_that_cannot_reach_a_member_never_interrupts_the_round():
    scene = ManagedScene(library=True).wait(1)
    scene.change(2, problem=Problem("Unschedulable", "no room", needs_a_person=False))
    scene.train(0, 1).broken.add((0, 2))
    scene.join(2)
    scene.update(2, unreachable=(scene.name(0),))  # an agent probes before it registers
    scene._unanswered_since[2, 0] = 0
    assert (scene.wait(15).workers, scene.verdicts, scene.status.avoided_nodes) == ([0, 1, 3], [None], ["node2"])


@pytest.mark.parametrize("fewest", [1, 2])
def test_a_link_that_is_broken_one_way_ends_in_a_replacement(fewest):
    scene = ManagedScene(minNodes=fewest, maxNodes=2, library=True).train(0, 1)
    scene.one_way.add((0, 1))
    assert (scene.wait(30).workers, scene.counters) == ([0, 2], NOTHING_COUNTED)


@pytest.mark.parametrize("fewest", [1, 2])
def test_if_the_wrong_end_was_replaced_the_other_goes_next(fewest):
    scene = ManagedScene(minNodes=fewest, maxNodes=2).train(0, 1)
    scene.broken.update((0, peer) for peer in range(1, 5))
    assert scene.wait(15).workers == [0, 2]
    scene.clear_deleted_pods()
    scene.join(2)
    assert (scene.wait(20).workers, scene.counters) == ([2, 3], NOTHING_COUNTED)


def test_crashes_on_a_link_that_resets_connections_are_not_counted():
    scene = training(2, library=False)
    scene.broken.add((0, 1))
    scene.wait(1)
    for worker in (0, 1):
        scene.report(worker, "failed", 1, BROKEN_CONNECTION)
    assert (scene.wait(5).verdicts[0], scene.counters) == ("LinkBroken", NOTHING_COUNTED)


def test_a_holder_that_was_set_aside_gets_its_time_to_save_in_a_suspension():
    scene = training(2)
    scene.broken.add((0, 1))
    assert scene.wait(3).members == [0]
    scene.edit(suspend=True)
    deletions = [action for action in scene.wait(1).actions if isinstance(action, Delete)]
    assert [action.at_once for action in deletions if action.child.name == scene.name(1)] == [False]


def test_a_node_that_missed_the_order_is_readmitted_in_a_new_etcd():
    scene = training(3)
    scene.silent.add(0)
    assert scene.wait(3).members == [1, 2]
    scene.report(0, "stopped")
    scene.empty_etcd()
    scene.silent.clear()
    assert scene.wait(5).members == [1, 2, 0]
