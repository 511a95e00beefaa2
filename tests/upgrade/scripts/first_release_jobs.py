"""Prints jobs with the statuses that the first release's own rules give them. It runs in that release's tree."""

import json

from tests.unit.managed_scene import ManagedScene
from tests.unit.scene import TorchrunScene


def eventful():
    """Returns a running job that has had a failure and an eviction."""
    scene = ManagedScene().train(0, 1, 2)
    scene.step(10)
    scene.wait(15).report(0, "failed", 1, "ValueError: bad batch")
    scene.wait(30).silent.add(2)
    scene.wait(30).step(20)
    assert scene.wait(15).counters == (1, 1)
    return scene


suspended, succeeded, torchrun = eventful(), eventful(), TorchrunScene().train(0, 1, 2)
for scene in (suspended, torchrun):
    scene.edit(suspend=True)
for worker in succeeded.members:
    succeeded.report(worker, "succeeded")
scenes = {"running": eventful(), "suspended": suspended, "succeeded": succeeded, "torchrun": torchrun}
print(json.dumps({name: scene.wait(15).job.to_json() for name, scene in scenes.items()}))
