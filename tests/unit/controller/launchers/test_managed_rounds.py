"""Who trains, under the Managed launcher."""

import pytest

from elasticjob.api.terms import Reason
from elasticjob.controller.planning.decision import Create, Delete
from elasticjob.controller.planning.snapshot import Phase, Problem
from elasticjob.controller.planning.view import Outage
from elasticjob.protocol.records import Round
from tests.support.managed_scene import ManagedScene

NO_ROOM = Problem("Unschedulable", "0/3 nodes are available", needs_a_person=False)


@pytest.fixture
def scene():
    return ManagedScene().train(0, 1, 2)


def test_a_quiet_job_is_left_alone(scene):
    status = scene.status
    scene.actions.clear()
    assert (scene.wait(120).status, scene.actions) == (status, [])


def test_the_first_round_waits_briefly_for_pods_on_their_way_but_not_for_those_with_no_room():
    scene = ManagedScene().wait(1)
    scene.join(0, 1)
    assert scene.wait(9).status.round == 0
    scene.change(2, problem=NO_ROOM)
    assert scene.wait().members == [0, 1]


def test_a_silent_member_is_evicted_at_the_timeout_and_the_survivors_keep_their_order(scene):
    scene.silent.add(0)
    assert scene.wait(9.5).counters == (0, 0)
    assert (scene.wait().counters, scene.order.stop) == ((0, 1), "abort")
    assert scene.wait().members == [1, 2]
    scene.join(3)
    assert scene.wait(2).members == [1, 2, 3]


def test_an_evicted_member_that_returns_disturbs_nothing(scene):
    scene.silent.add(0)
    orders = list(scene.wait(12).orders)
    scene.silent.clear()
    assert scene.wait(30).orders == orders
    assert not scene.agents[0].running


def test_a_first_member_that_freezes_as_the_round_forms_is_left_behind():
    scene = ManagedScene().wait(10)
    scene.join(0, 1, 2)
    scene.wait()
    scene.silent.add(0)
    assert (scene.wait(11).members, scene.counters) == ([1, 2], (0, 1))


def test_a_planned_change_waits_for_the_leavers_checkpoint_and_starts_its_replacement_at_once(scene):
    scene.busy.add(0)
    scene.delete(0)
    scene.actions.clear()
    assert [type(action) for action in scene.wait().actions] == [Round, Create]
    assert (scene.wait(80).order, scene.status.round) == (Round(1, "drain", 90, mode="Auto", full_nodes=3), 1)
    scene.busy.clear()
    assert (scene.wait().members, scene.counters) == ([1, 2], (0, 0))


def test_a_drain_is_hardened_when_a_member_dies_in_it(scene):
    scene.busy.update((0, 1, 2))
    scene.delete(0)
    scene.wait()
    scene.silent.add(0)
    assert scene.wait(9).order.stop == "drain"
    assert scene.wait(2).members == [1, 2]


def test_suspending_orders_a_drain_before_any_pod_is_deleted(scene):
    scene.actions.clear()
    scene.edit(suspend=True)
    first, second, *_ = scene.wait().actions
    assert (first.stop, type(second)) == ("drain", Delete)
    scene.silent.update((0, 1, 2))
    scene.clear_deleted_pods()
    scene.edit(suspend=False)
    assert (scene.train(3, 4, 5).status.round, scene.order.cause) == (2, "Suspended")


def test_an_agent_that_is_signalled_without_a_deletion_is_replaced_for_free(scene):
    scene.update(1, leaving=True)
    assert scene.wait().order.stop == "drain"
    scene.exit(1, 143)
    assert (scene.wait(20).members, scene.counters) == ([0, 2], (0, 0))


def test_newcomers_are_admitted_in_one_batch():
    scene = ManagedScene(maxNodes=5, replicas=2).train(0, 1)
    scene.edit(replicas=5)
    for worker in (2, 3, 4):
        scene.wait(3).join(worker)
    assert [entry.nodes for entry in scene.wait(2).status.history] == [2, 5]


def test_growth_waits_for_the_scale_up_delay():
    scene = ManagedScene(scaleUpDelaySeconds=60).train(0, 1)
    scene.join(2)
    assert scene.wait(45).members == [0, 1]
    assert scene.wait(10).members == [0, 1, 2]


def test_only_allowed_sizes_train_and_a_spare_steps_in_at_once():
    scene = ManagedScene(maxNodes=5, allowedNodes=[2, 4]).train(0, 1, 2)
    assert (scene.members, scene.condition("Degraded")) == ([0, 1], ("True", "NodesJoining"))
    scene.join(3, 4)
    assert (scene.wait(2).members, scene.condition("Degraded")[0]) == ([0, 1, 2, 3], "False")
    scene.delete(1)
    assert scene.wait(1).members == [0, 2, 3, 4]


def test_a_spare_leaves_or_is_evicted_without_a_new_round():
    scene = ManagedScene(maxNodes=4, allowedNodes=[2]).train(0, 1, 2, 3)
    scene.edit(replicas=3)
    assert scene.wait(2).workers == [0, 1, 2]
    scene.silent.add(2)
    assert (scene.wait(11).counters, scene.verdicts) == ((0, 1), [None])


def test_edited_bounds_take_effect(scene):
    scene.edit(max_nodes=2)
    assert scene.wait(1).members == [0, 1]
    scene.edit(min_nodes=4, max_nodes=4)
    assert (scene.wait(1).condition("Running"), scene.order.stop) == (("False", "BelowMinNodes"), "drain")
    scene.join(3, 4)
    assert (scene.wait(1).members, scene.verdicts) == ([0, 1, 3, 4], ["ScaledDown", "Resized", None])


def test_a_pod_that_pulls_for_longer_than_the_join_timeout_holds_nobody_up():
    scene = ManagedScene().train(0, 1)
    scene.change(2, phase=Phase.CREATING)
    assert (scene.wait(700).workers, scene.counters, scene.verdicts) == ([0, 1, 2], (0, 0), [None])


def test_a_new_etcd_restarts_nobody_and_numbers_go_on(scene):
    old = scene.etcd
    scene.outage = Outage(Reason.UNREACHABLE, "no answer")
    scene.wait(21)
    assert (scene.etcd != old, scene.wait(60).verdicts, scene.counters) == (True, [None], (0, 0))
    assert all(agent.running for agent in scene.agents.values())
    scene.delete(2)
    assert (scene.wait(1).order.number, scene.members) == (2, [0, 1])


def test_a_round_that_was_recorded_but_never_written_is_written_later():
    scene = ManagedScene().wait(1)
    scene.join(0, 1, 2)
    scene.wait()
    scene.empty_etcd()
    assert (scene.wait(1).order.number, scene.agents[0].running) == (1, True)


def test_a_job_keeps_the_agent_that_it_started_with(scene):
    scene.job.status.agent_image = "agent:0"
    assert scene.wait().status.agent_image == "agent:0"


def test_a_resumed_job_waits_for_an_old_pod_on_a_dead_machine_only_until_it_is_overdue(scene):
    scene.edit(suspend=True)
    scene.wait().vanish(1, 2)
    scene.silent.add(0)
    scene.wait(11).edit(suspend=False)
    assert scene.wait(1).train(3, 4, 5).wait(70).status.round == 1
    assert scene.wait(4).members == [3, 4, 5]


def test_the_status_says_that_a_longer_grace_period_is_only_for_new_pods(scene):
    assert scene.condition("PodsOutdated") is None
    scene.edit(checkpoint_grace_seconds=300)
    assert scene.wait().condition("PodsOutdated") == ("True", "GracePeriodRaised")
    assert "3 pods" in scene.message("PodsOutdated")
    assert scene.events[-1].reason == "GracePeriodRaised"
    scene.vanish(0, 1, 2)
    assert scene.wait(15).train(3, 4, 5).condition("PodsOutdated") is None
