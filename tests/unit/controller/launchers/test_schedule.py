"""When a Torchrun job's state is read, and which readings are worth a pass over the job."""

import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from elasticjob.controller.launchers.torchrun.ledger import Ledger
from elasticjob.controller.launchers.torchrun.schedule import Schedule
from tests.support.scene import TorchrunScene, make_node, make_state

QUIET_SECONDS = 5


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


@pytest.mark.parametrize(("event", "steady"), EVENTS.values(), ids=EVENTS)
def test_anything_but_heartbeats_is_news(event, steady):
    scene = TorchrunScene()
    scene.train(0, 1)
    announced_at = scene.clock
    event(scene)
    read_for(scene, QUIET_SECONDS)
    assert scene.ledger.is_steady(announced_at, QUIET_SECONDS) is steady


def test_a_member_that_leaves_between_two_passes_is_silent_only_from_its_last_heartbeat():
    scene = TorchrunScene()
    scene.train(0, 1)
    read_for(scene, 4)
    del scene.state.participants[scene.nodes[1]]
    read_for(scene, 1)
    assert sorted(scene.view().silences.values()) == [0, 1]


def running_state(now, last_beats):
    """Each member beats once a second, up to its last beat."""
    state = make_state()
    state.complete = True
    for rank, last in enumerate(last_beats):
        node = make_node(f"10.0.0.{rank}")
        state.participants[node] = rank
        state.last_heartbeats[node] = datetime.fromtimestamp(min(last, now - (now - last) % 1), UTC)
    return state


def poll(state_at, timeout, start=100.0, stop=160.0):
    """Yields the time of each reading, with its view if it was announced. A reading takes 5 ms."""
    ledger, now = Ledger(), start
    schedule = Schedule(ledger, timeout)
    while now < stop:
        if state := state_at(now):
            ledger.record(state, now)
        else:
            ledger.record_outage()
        yield now, ledger.view({}) if schedule.should_report(now) else None
        now += schedule.pause(now) + 0.005


def gaps(readings):
    return {round(later - earlier, 3) for (earlier, _), (later, _) in pairwise(readings)}


@pytest.mark.parametrize("timeout", [3, 10, 19])
def test_an_expiry_is_announced_within_a_second_and_never_early(timeout):
    for seed in range(100):
        last_beats = random.Random(seed).uniform(110, 130), 999
        readings = poll(lambda now, beats=last_beats: running_state(now, beats), timeout)
        noticed = next(now for now, view in readings if view and view.members[0].silent_for >= timeout)
        assert 0 <= noticed - (last_beats[0] + timeout) < 1, seed


def test_quiet_jobs_are_read_together_and_seldom_cost_a_pass():
    first, second = (
        [reading for reading in poll(lambda now: running_state(now, [999]), 10, start) if reading[0] > 110]
        for start in (100.0, 101.3)
    )
    assert [now for now, _ in first] == pytest.approx([now for now, _ in second])
    assert gaps(first) == {0.8}
    assert sum(view is not None for _, view in first) <= 10


def test_an_outage_is_read_more_often_and_always_announced():
    readings = poll(lambda now: running_state(now, [999]) if now < 120 else None, 10)
    during = [reading for reading in readings if reading[0] > 120]
    assert gaps(during) == {0.4}
    assert all(view is not None for _, view in during)


def test_members_that_keep_expiring_do_not_speed_up_the_polling_without_bound():
    last_beats = []

    def with_one_more(now):
        last_beats.append(now)
        return running_state(now, last_beats)

    readings = list(poll(with_one_more, 3, stop=130))
    assert len(readings) <= 30 * (10 + 2.5)
