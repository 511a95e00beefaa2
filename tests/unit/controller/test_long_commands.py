import pytest

from tests.support.managed_scene import ManagedScene
from tests.support.scene import TorchrunScene


@pytest.mark.parametrize("kind", [ManagedScene, TorchrunScene])
def test_a_command_that_is_too_long_to_read_fails_the_job_before_it_has_a_pod(kind):
    scene = kind(container={"command": ["sh", "-c", "torchrun --nnodes=1 t.py" + " a" * 500_000]})
    scene.wait()
    assert (scene.condition("Failed"), scene.pods) == (("True", "CommandTooLong"), {})
