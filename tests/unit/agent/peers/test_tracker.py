"""Whom an agent probes, and when it gives a peer up."""

from collections import Counter

import pytest

from elasticjob.agent.peers.tracker import PeerTracker


def tracker_of(place, size, timeout=10):
    members = [f"pod-{number}" for number in range(size)]
    tracker = PeerTracker(f"pod-{place}", timeout)
    tracker.set_members(members)
    return tracker, set(members)


def run(tracker, located, seconds, silent=(), sweeping=False):
    """Returns the peers that were probed in each tick."""
    ticks = []
    for _ in range(round(seconds / tracker.interval)):
        ticks.append(tracker.tick(tracker.interval, located, sweeping))
        for peer in set(ticks[-1]) - set(silent):
            tracker.answered(peer)
    return ticks


@pytest.mark.parametrize("size", [2, 3, 4, 5, 8, 101])
def test_every_member_has_two_witnesses_if_there_are_as_many_and_watches_at_most_three(size):
    watched = [run(*tracker_of(place, size), 1)[-1] for place in range(size)]
    witnesses = Counter(peer for peers in watched for peer in peers)
    assert max(map(len, watched)) <= 3
    assert (len(witnesses), min(witnesses.values()) >= min(2, size - 1)) == (size, True)


@pytest.mark.parametrize(("timeout", "threshold"), [(3, 0.5), (10, 0.8), (60, 4.8)])
def test_a_silent_peer_is_lost_after_a_share_of_the_heartbeat_timeout_and_found_when_it_answers(timeout, threshold):
    tracker, located = tracker_of(0, 3, timeout)
    run(tracker, located, 0.75 * threshold, silent=["pod-1"])
    assert tracker.lost == ()
    run(tracker, located, 0.5 * threshold, silent=["pod-1"])
    assert tracker.lost == ("pod-1",)
    run(tracker, located, threshold)
    assert tracker.lost == ()


def test_each_false_alarm_doubles_that_peers_threshold_which_then_sinks_back():
    tracker, located = tracker_of(0, 3)
    for expected in (1.6, 3.2, 6.4, 10):
        run(tracker, located, 9, silent=["pod-1"])
        run(tracker, located, 0.2)
        assert (tracker.threshold("pod-1"), tracker.threshold("pod-2")) == (pytest.approx(expected, rel=0.15), 0.8)
    run(tracker, located, 600)
    assert tracker.threshold("pod-1") == 0.8


def test_a_witness_that_was_held_up_itself_blames_nobody():
    tracker, located = tracker_of(0, 3)
    tracker.tick(60, located, sweeping=False)
    assert tracker.lost == ()


def test_a_peer_whose_address_is_unknown_is_not_blamed_and_one_that_refuses_is_at_once():
    tracker, _ = tracker_of(0, 3)
    run(tracker, {"pod-2"}, 5)
    tracker.refused("pod-2")
    assert tracker.lost == ("pod-2",)


@pytest.mark.parametrize("size", [10, 500])
def test_a_sweep_finds_a_broken_link_to_any_member_at_a_cost_that_does_not_grow(size):
    for victim in (2, size // 3, size - 2):
        tracker, located = tracker_of(0, size)
        assert max(map(len, run(tracker, located, 2 + size / 15, silent=[f"pod-{victim}"], sweeping=True))) <= 8
        assert tracker.lost == (f"pod-{victim}",)


def test_a_member_that_is_cut_off_reports_a_bounded_number_and_keeps_trying_them_once_it_is_set_aside():
    tracker, located = tracker_of(0, 500)
    run(tracker, located, 30, silent=located, sweeping=True)
    lost = tracker.lost
    tracker.set_members(sorted(located - {"pod-0"}))
    assert 3 < len(lost) <= 12
    assert set(lost) <= set(run(tracker, located, 1, silent=located)[-1])


def test_a_peer_that_was_set_aside_and_comes_back_has_twice_the_threshold():
    tracker, located = tracker_of(0, 3)
    run(tracker, located, 1, silent=["pod-1"])
    tracker.set_members(["pod-0", "pod-2"])
    tracker.set_members(["pod-0", "pod-2", "pod-1"])
    assert (tracker.lost, tracker.threshold("pod-1")) == ((), 1.6)
