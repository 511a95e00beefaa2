"""A machine whose rank has drifted becomes a suspect, and is left if that happens again."""

from elasticjob.protocol import causes, records
from elasticjob.protocol.records import Outcome
from tests.unit.controller.failures.test_not_finite import training


def drift(scene, *workers):
    rank, pods = min(map(scene.members.index, workers), default=None), tuple(map(scene.name, workers))
    for worker in scene.members:
        scene.report(worker, "failed")
        outcome = Outcome(scene.status.round, "failed", rank, 1, "differ", causes.DRIFTED, step=9, sources=pods)
        scene.write(records.OUTCOMES + scene.name(worker), outcome)
    return scene.wait(2)


def test_one_drift_costs_a_round_and_no_node():
    scene = drift(training(), 1)
    assert (scene.verdicts, scene.members, scene.counters) == (["RanksDrifted", None], [0, 1, 2], (0, 0))
    assert [(found.node_name, found.rank, found.step) for found in scene.status.drifts] == [("node1", 1, 9)]
    assert (scene.status.avoided_nodes, scene.status.faulty_nodes, scene.status.not_finite) == (["node1"], [], None)


def test_a_machine_that_drifts_twice_is_left():
    scene = drift(drift(training(), 1), 1)
    assert (scene.members, scene.status.faulty_nodes, scene.counters) == ([0, 2], ["node1"], (0, 0))


def test_drifts_on_several_machines_condemn_none_and_fail_the_job_if_they_go_on():
    scene = drift(drift(drift(drift(training(), 1), 2), 1), 2)
    assert (scene.members, scene.status.faulty_nodes) == ([0, 1, 2], [])
    assert (drift(scene, 1).condition("Failed"), scene.status.faulty_nodes) == (("True", "RanksDrifted"), [])


def test_with_no_majority_the_job_fails():
    scene = drift(training())
    assert (scene.condition("Failed"), scene.counters) == (("True", "RanksDrifted"), (0, 0))
    assert "no majority" in scene.message("Failed")
