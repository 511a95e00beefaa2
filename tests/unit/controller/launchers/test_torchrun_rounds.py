"""Who is in the job, under the Torchrun launcher."""

from dataclasses import replace

import pytest

from elasticjob.controller.decide import decide
from elasticjob.controller.planning.decision import Create, Delete, Edit
from elasticjob.controller.planning.snapshot import Phase, Problem
from tests.support.scene import TorchrunScene

NO_ROOM = Problem("Unschedulable", "0/3 nodes are available", needs_a_person=False)


@pytest.fixture
def scene():
    return TorchrunScene().train(0, 1, 2)


def test_workers_are_created_only_once_etcd_answers():
    scene = TorchrunScene().wait()
    assert scene.workers == []
    assert scene.condition("RendezvousReady") == ("False", "Provisioning")
    assert scene.wait().workers == [0, 1, 2]


def test_a_quiet_job_is_left_alone(scene):
    status = scene.status
    scene.actions.clear()
    scene.events.clear()
    scene.wait(120)
    assert (scene.status, scene.actions, scene.events) == (status, [], [])


def test_a_cache_that_lags_causes_no_second_pod():
    scene = TorchrunScene().wait(1)
    lagging = replace(scene.snapshot(), pods={scene.etcd: scene.pods[scene.etcd]})
    assert [action.child.name for action in decide(lagging, scene.now).actions] == [scene.name(n) for n in range(3)]


def test_a_silent_member_is_evicted_at_the_timeout_and_replaced_at_once(scene):
    scene.silent.add(1)
    assert scene.wait(9.5).counters == (0, 0)
    scene.actions.clear()
    assert scene.wait().counters == (0, 1)

    assert [type(action) for action in scene.actions] == [Delete, Edit, Create]
    assert scene.actions[0].at_once
    assert (scene.workers, scene.status.avoided_nodes) == ([0, 2, 3], ["node1"])
    assert (scene.state.round, scene.state.wait_list) == (1, {scene.nodes[0], scene.nodes[2]})
    assert scene.train(0, 2).verdicts == ["NodeEvicted", None]


def test_a_member_that_its_peers_pruned_is_evicted_and_the_round_reopened(scene):
    del scene.state.participants[scene.nodes[2]], scene.state.last_heartbeats[scene.nodes[2]]
    assert scene.wait(10).counters == (0, 1)
    assert scene.state.wait_list == {scene.nodes[0], scene.nodes[1]}


def test_an_operator_that_starts_measures_silence_from_then(scene):
    scene.silent.add(1)
    scene.clock += 3600
    scene.restart_operator()
    assert scene.wait(10).counters == (0, 0)
    assert scene.wait().counters == (0, 1)


def test_an_eviction_that_was_recorded_but_not_carried_out_is_finished_later(scene):
    scene.silent.add(1)
    scene.wait(9.5)
    scene.clock += 0.5
    scene.job.status = decide(scene.snapshot(), scene.now).status
    scene.restart_operator()

    assert scene.wait().counters == (0, 1)
    assert scene.pods[scene.name(1)].deleting
    assert scene.state.round == 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda scene: scene.delete(0),
        lambda scene: scene.vanish(0),
        lambda scene: (scene.exit(0, 143), scene.change(0, disruption="it was disrupted (PreemptionByScheduler)")),
        lambda scene: (scene.exit(0, 0), scene.delete(0)),
    ],
    ids=["deleted", "gone", "preempted", "exits 0 when deleted"],
)
def test_a_lost_pod_is_replaced_for_free(scene, loss):
    loss(scene)
    scene.wait()
    assert (scene.workers, scene.state.round) == ([1, 2, 3], 1)
    assert scene.train(1, 2, 3).counters == (0, 0)


def test_an_evicted_member_that_returns_is_not_fought_over_and_costs_no_failure(scene):
    scene.silent.add(0)
    scene.wait(10)
    scene.change(3, problem=NO_ROOM)
    scene.form(1, 2)
    scene.wait()

    scene.silent.clear()
    scene.join(0)
    scene.wait(2)
    assert scene.nodes[0] in scene.state.wait_list
    scene.form(0, 1, 2)
    scene.wait()
    scene.vanish(0)
    scene.wait(10)
    assert scene.nodes[0] not in scene.state.last_heartbeats
    assert scene.train(1, 2).counters == (0, 1)


def test_a_pod_that_pulls_for_many_minutes_is_neither_evicted_nor_timed_out():
    scene = TorchrunScene().train(0, 1)
    scene.change(2, phase=Phase.CREATING)
    scene.wait(700)
    assert (scene.workers, scene.counters, scene.status.nodes) == ([0, 1, 2], (0, 0), 2)


def test_a_pod_bound_to_a_dead_node_is_replaced_elsewhere():
    scene = TorchrunScene().train(0, 1)
    scene.change(2, phase=Phase.BOUND, node="dead")
    scene.wait(30)
    assert (scene.workers, scene.status.avoided_nodes, scene.verdicts) == ([0, 1, 3], ["dead"], [None])


def test_pods_that_a_kubelet_rejects_are_not_replaced_in_a_hot_loop():
    scene = TorchrunScene().train(0, 1)
    scene.change(2, phase=Phase.ENDED, active=False, disruption="its node rejected it")
    assert scene.wait(10).workers == [0, 1]
    assert scene.wait().workers == [0, 1, 3]


def test_scaling_down_takes_pending_pods_then_waiting_ones_then_the_highest_rank():
    scene = TorchrunScene(minNodes=1, maxNodes=4).train(3, 1)
    scene.start(0)
    scene.join(0)
    for replicas, left in ((3, [0, 1, 3]), (2, [1, 3]), (1, [3])):
        scene.edit(replicas=replicas)
        assert scene.wait().workers == left


@pytest.mark.parametrize(
    ("third_pod", "waits"),
    [({"problem": NO_ROOM}, False), ({"phase": Phase.CREATING}, True), ({"phase": Phase.CREATING, "age": 60}, False)],
    ids=["unschedulable", "about to start", "slow"],
)
def test_the_last_call_ends_as_soon_as_nobody_else_is_expected(third_pod, waits):
    scene = TorchrunScene().wait(1)
    scene.start(0, 1)
    scene.change(2, **third_pod)
    scene.join(0, 1)
    scene.wait()
    assert (scene.state.deadline > scene.now) == waits


def test_nodes_that_never_reach_the_next_round_get_new_pods(scene):
    scene.delete(0)
    scene.wait(45)
    assert scene.workers == [1, 2, 3]
    scene.wait(1)
    assert (scene.workers, scene.counters) == ([], (0, 0))


def test_an_edit_between_an_unseen_suspend_and_resume_replaces_every_pod(scene):
    scene.edit(procs_per_node=4)
    scene.wait()
    assert scene.train(3, 4, 5).verdicts == ["SpecChanged", None]
