"""Which readings of a Torchrun job's state are worth a pass over the job."""

from datetime import timedelta

import pytest

from tests.unit.scene import TorchrunScene

PATIENCE = 5


def read_for(scene, seconds):
    """As the feed does between two passes."""
    for _ in range(seconds):
        scene.clock += 1
        for worker, node in scene.nodes.items():
            if worker not in scene.silent and node in scene.state.last_heartbeats:
                scene.state.last_heartbeats[node] += timedelta(seconds=1)
        scene.ledger.record(scene.state, scene.clock)


EVENTS = {
    "only heartbeats": (lambda scene: None, True),
    "a member goes silent": (lambda scene: scene.silent.add(1), False),
    "a newcomer waits": (lambda scene: scene.join(2), False),
    "a member leaves": (lambda scene: scene.state.participants.pop(scene.nodes[1]), False),
    "the same members form a new round": (lambda scene: setattr(scene.state, "round", 9), False),
    "the rendezvous is closed": (lambda scene: setattr(scene.state, "closed", True), False),
    "etcd was unreachable": (lambda scene: scene.ledger.record_outage(), False),
}


@pytest.mark.parametrize(("event", "calm"), EVENTS.values(), ids=EVENTS)
def test_anything_but_heartbeats_is_news(event, calm):
    scene = TorchrunScene()
    scene.train(0, 1)
    announced_at = scene.clock
    event(scene)
    read_for(scene, PATIENCE)
    assert scene.ledger.is_calm(announced_at, PATIENCE) is calm


def test_a_member_that_leaves_between_two_passes_is_silent_only_from_its_last_heartbeat():
    scene = TorchrunScene()
    scene.train(0, 1)
    read_for(scene, 4)
    del scene.state.participants[scene.nodes[1]]
    read_for(scene, 1)
    assert sorted(scene.view().silences.values()) == [0, 1]
