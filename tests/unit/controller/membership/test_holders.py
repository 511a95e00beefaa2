"""The last holder keeps its pod, or gets its time to save, also when etcd can't say which one that is."""

import pytest

from elasticjob.api.terms import Reason
from elasticjob.controller.planning.decision import Decision, Delete
from elasticjob.controller.planning.snapshot import Problem
from elasticjob.controller.planning.view import Outage
from tests.support.managed_scene import ManagedScene

NO_ROOM = Problem("Unschedulable", "0/3 nodes are available", needs_a_person=False)
OUTAGE = Outage(Reason.UNREACHABLE, "no answer")


def unread(scene):
    scene.reconcile_without_etcd()


def unreachable(scene):
    scene.outage = OUTAGE
    scene.wait(2).outage = None


def empty(scene):
    """etcd has been replaced, and the agents have yet to find the new one."""
    was_silent, scene.silent = scene.silent, set(scene.agents)
    scene.empty_etcd()
    scene.wait(2).silent = was_silent


unknown = pytest.mark.parametrize("pass_without_news", [unread, unreachable, empty])


def deletions(scene):
    """By worker: whether it was given no time."""
    found = (action for action in scene.actions if isinstance(action, Delete) and "worker" in action.child.name)
    return {int(action.child.name.rpartition("-")[2]): action.at_once for action in found}


def with_the_only_holder_set_aside():
    scene = ManagedScene(minNodes=1, maxNodes=2, library=True, heartbeatTimeoutSeconds=30).train(0, 1)
    scene.update(0, state_step=None)
    scene.silent.add(1)
    assert (scene.wait(4).status.workers[1].set_aside is not None, scene.status.round) == (True, 1)
    return scene


def short_of_its_minimum(library=True):
    """Its gang timeout is due at the next pass."""
    scene = ManagedScene(minNodes=3, scheduling={"gangTimeoutSeconds": 30}, library=library).train(0, 1, 2)
    scene.take_steps(1, in_place=library).vanish(2)
    scene.wait(15).change(3, problem=NO_ROOM)
    scene.wait(25).clock += 6
    return scene


@unknown
def test_a_gang_timeout_waits_until_it_knows_which_pod_to_keep(pass_without_news):
    pass_without_news(scene := short_of_its_minimum())
    assert scene.workers == [0, 1, 3]
    assert scene.wait(1).workers == [0]


def test_it_need_not_wait_for_a_script_that_keeps_no_state():
    empty(scene := short_of_its_minimum(library=False))
    assert scene.workers == []


def test_nothing_is_decided_until_etcd_has_been_read():
    scene = ManagedScene().train(0, 1, 2)
    scene.vanish(1)
    scene.edit(suspend=True)
    assert scene.reconcile_without_etcd() == Decision(scene.status)
    assert scene.workers == [0, 1, 2]


def test_a_gang_timeout_keeps_a_holder_that_has_yet_to_say_how_far_it_has_come():
    scene = short_of_its_minimum()
    scene.update(0, state_step=None)
    scene.in_script.add(1)
    scene.update(1, running=True, state_step=0)
    assert scene.wait().workers == [1]


@unknown
def test_a_scale_down_waits_until_it_knows_which_pod_to_keep(pass_without_news):
    scene = with_the_only_holder_set_aside()
    scene.edit(replicas=1)
    pass_without_news(scene)
    assert deletions(scene) == {}
    scene.silent.clear()
    assert deletions(scene.wait(2)) == {0: False}


def test_a_notice_is_not_carried_out_while_etcd_is_away():
    scene = ManagedScene(library=True).train(0, 1, 2)
    scene.busy.add(0)
    scene.edit(replicas=2)
    assert scene.wait().status.workers[2].leaving
    unreachable(scene)
    assert (deletions(scene), scene.verdicts) == ({}, [None])
    scene.busy.clear()
    assert scene.wait(3).members == [0, 1]


@unknown
@pytest.mark.parametrize("edit", [{"suspend": True}, {"procs_per_node": 2}, {"active_deadline_seconds": 1}], ids=str)
def test_a_holder_that_was_set_aside_gets_its_time_to_save(edit, pass_without_news):
    scene = with_the_only_holder_set_aside()
    scene.edit(**edit)
    pass_without_news(scene)
    assert deletions(scene.wait(35)).get(1) is False or scene.pods[scene.name(1)].halted


def test_a_suspended_job_keeps_an_unreachable_etcd_for_its_agents_last_reports():
    scene = ManagedScene(library=True).train(0, 1, 2)
    scene.edit(suspend=True)
    unreachable(scene)
    assert scene.wait().order.suspended


def test_no_round_begins_in_a_new_etcd_before_the_holder_that_was_set_aside_is_heard():
    scene = with_the_only_holder_set_aside()
    scene.empty_etcd()
    assert scene.wait(10).status.round == 1
    scene.silent.clear()
    assert (scene.wait(5).members, scene.lost_its_state) == ([0, 1], False)


@pytest.mark.parametrize(("silent", "expected"), [({1}, {1: True}), ({0, 1}, {0: False, 1: False})])
def test_a_node_that_is_evicted_gets_time_to_save_if_no_other_has_the_state(silent, expected):
    scene = ManagedScene(minNodes=1, maxNodes=2, library=True).train(0, 1)
    scene.silent |= silent
    assert deletions(scene.wait(25)) == expected


def test_no_round_begins_while_the_last_holder_saves_on_its_way_out():
    scene = ManagedScene(minNodes=1, maxNodes=2, library=True).train(0, 1)
    scene.update(0, state_step=None)
    scene.declining.add(0)
    scene.delete(1)
    assert scene.wait(20).status.round == 1
    scene.exit(1, 143)
    assert scene.wait(1).status.round == 2


def test_a_spare_with_an_older_state_does_not_begin_a_round_while_the_last_holder_saves():
    scene = ManagedScene(minNodes=1, maxNodes=2, spares=1, library=True).train(0, 1, 2)
    scene.update(0, state_step=None)
    scene.update(2, state_round=0, state_step=3)
    scene.declining.add(0)
    scene.delete(1)
    assert scene.wait(20).status.round == 1
    scene.exit(1, 143)
    assert scene.wait(1).members == [0, 2]
