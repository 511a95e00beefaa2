"""What the status says of a job that could lose work or train wrongly."""

import pytest

from elasticjob.protocol import records
from tests.support.managed_scene import ManagedScene


@pytest.fixture
def scene():
    return ManagedScene(library=True).train(0, 1, 2)


def test_a_part_that_differs_by_rank_is_named_once_and_for_good(scene):
    for worker in (0, 1):
        scene.update(worker, differing_parts=("state.reader",))
        scene.wait()
    scene.vanish(0, 1)
    assert "state.reader" in scene.wait(30).message("StateDiffers")
    assert scene.warnings().count("PartsDifferByRank") == 1


@pytest.mark.parametrize(
    ("policy", "framework", "is_warned"),
    [("Restart", "lightning", True), ("InPlace", "lightning", False), ("Restart", "", False)],
)
def test_a_frameworks_script_is_warned_of_when_a_restart_changes_its_size(policy, framework, is_warned):
    scene = ManagedScene(resizePolicy=policy).train(0, 1, 2)
    scene.write(records.PROGRESS, records.Progress(1, 5, framework=framework))
    scene.wait(1).report(0, "failed", 1, "ValueError")
    assert (scene.wait(20).status.round, scene.status.framework) == (2, framework or None)
    assert (scene.status.resized_by, "ResizedByRestart" in scene.warnings()) == ("Restart", False)
    scene.edit(replicas=2)
    found = [event.message for event in scene.wait(20).events if event.reason == "ResizedByRestart"]
    assert ["2 nodes after 3" in message and "Auto" in message for message in found] == [True] * is_warned


def test_the_full_size_is_the_first_maximum_and_agents_hear_of_a_suspension():
    scene = ManagedScene(library=True, resizePolicy="InPlace").train(0, 1, 2)
    scene.declining.add(0)
    scene.edit(max_nodes=2)
    assert scene.wait(20).status.full_nodes == 3
    scene.edit(suspend=True)
    assert [order.suspended for order in scene.wait(1).orders if order.stop] == [False, True]
