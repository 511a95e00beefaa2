"""Which agent a job has, through an upgrade of the operator."""

import pytest

from tests.support.managed_scene import ManagedScene
from tests.unit.controller.queueing.queue_scene import QueueScene


@pytest.mark.parametrize("mode", ["Auto", None], ids=["new", "from before the modes"])
def test_a_job_keeps_its_agent_while_it_runs_and_gets_the_present_one_when_it_is_resumed(mode):
    scene = ManagedScene().train(0, 1, 2)
    scene.status.resize_mode, scene.agent_image = mode, "agent:2"
    scene.delete(2)
    assert scene.wait(5).status.agent_image == "agent:1"
    scene.edit(suspend=True)
    scene.wait(5).edit(suspend=False)
    assert (scene.wait().status.agent_image, scene.status.resize_mode) == ("agent:2", mode)


def test_so_does_a_job_that_its_queue_admits_again():
    scene = QueueScene(quota=2).start_pods()
    scene.agent_image = "agent:2"
    scene.evict(scene.minimum.name)
    assert (scene.let_pods_end().let_pods_end().status.queue.admitted, scene.status.agent_image) == (True, "agent:2")


def test_so_does_a_job_that_was_suspended_edited_and_resumed_unseen():
    scene = ManagedScene().train(0, 1, 2)
    scene.agent_image = "agent:2"
    scene.edit(procs_per_node=2)
    assert (scene.wait().verdicts, scene.workers) == (["SpecChanged"], [])
    scene.vanish(0, 1, 2)
    assert scene.wait(15).status.agent_image == "agent:2"
