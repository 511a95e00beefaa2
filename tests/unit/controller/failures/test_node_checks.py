"""A node that fails its check is replaced before it has joined, unless every machine fails."""

import pytest

from tests.support.managed_scene import ManagedScene

WRONG = {"check_problem": "cuda:0 has multiplied two matrices wrongly.", "speed": 0}


def arrive(scene, worker, machine=None, **result):
    scene.join(worker)
    scene.change(worker, node=machine or f"node{worker}")
    scene.update(worker, **{"device": "H100", "speed": 900} | result)
    return scene.wait(1)


def two_of_three():
    return arrive(arrive(ManagedScene().wait(1), 0), 1).wait(20)


def reasons(scene):
    return [event.reason for event in scene.events if event.reason in ("NodeFaulty", "NodeCheckFailed")]


def test_a_newcomer_that_fails_is_replaced_elsewhere_while_the_others_train():
    scene = arrive(two_of_three(), 2, **WRONG).wait(5)
    assert (scene.verdicts, scene.workers, scene.status.faulty_nodes) == ([None], [0, 1, 3], ["node2"])
    assert (arrive(scene, 3).wait(5).members, scene.counters) == ([0, 1, 3], (0, 0))


def test_one_that_fails_first_waits_for_its_peers_results():
    scene = arrive(arrive(ManagedScene(minNodes=1).wait(1), 0, **WRONG), 1, **WRONG).wait(20)
    assert (scene.members, reasons(scene)) == ([], [])
    assert (arrive(scene, 2).wait(20).members, scene.status.faulty_nodes) == ([2], ["node0", "node1"])


def test_a_check_that_fails_on_every_machine_passes():
    scene = ManagedScene().wait(1)
    for worker in range(3):
        arrive(scene, worker, **WRONG)
    assert (scene.wait(9).members, scene.status.faulty_nodes, reasons(scene)) == (
        [0, 1, 2],
        [],
        ["NodeCheckFailed"] * 3,
    )


@pytest.mark.parametrize("machine", ["node0", "node1"])
def test_a_job_of_one_node_tries_one_more(machine):
    scene = arrive(ManagedScene(minNodes=1, maxNodes=1).wait(1), 0, **WRONG).wait(40)
    assert (scene.members, scene.workers, scene.status.avoided_nodes) == ([], [1], ["node0"])
    assert arrive(scene, 1, machine, **WRONG).wait(40).members == [1]


@pytest.mark.parametrize(
    ("result", "members"),
    [
        ({"speed": 299}, [0, 1]),
        ({"speed": 300}, [0, 1, 2]),
        ({"speed": 9, "device": "T4"}, [0, 1, 2]),
        ({"device": "", "speed": 0}, [0, 1, 2]),
    ],
    ids=["slow", "a little slow", "another device", "can't tell"],
)
def test_speed_is_compared_with_that_of_the_same_device(result, members):
    scene = arrive(two_of_three(), 2, **result).wait(9)
    assert (scene.members, scene.status.faulty_nodes) == (members, [])


def test_a_slow_node_is_replaced_only_once():
    scene = arrive(arrive(two_of_three(), 2, speed=9).wait(5), 3, speed=9).wait(9)
    assert (scene.members, reasons(scene), scene.status.failed_checks) == ([0, 1, 3], ["NodeCheckFailed"] * 2, None)


def test_members_on_the_same_machine_train_on():
    scene = arrive(two_of_three(), 2, "node0", **WRONG).wait(9)
    assert (scene.members, scene.workers, scene.verdicts) == ([0, 1], [0, 1, 3], [None])
