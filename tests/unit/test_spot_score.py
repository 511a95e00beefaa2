"""The replay of spot machines counts the samples of kept steps, and nothing else."""

import pytest

from benchmarks.spot import steps
from benchmarks.spot.score import Played, score
from benchmarks.spot.steps import STEADY_STEPS, Step
from benchmarks.spot.traces import Stretch
from benchmarks.spot.workload import BATCH, GLOBAL_BATCH, PASS_SECONDS, SAMPLES


def step(number, time=0, round="a", processes=8, size=GLOBAL_BATCH, first=None):
    first = (number - 1) * GLOBAL_BATCH % SAMPLES if first is None else first
    return Step(round, number, time, processes, frozenset(range(first, first + size)))


def test_a_step_has_the_samples_of_all_its_passes_once():
    lines = ["samples a 1 0 1", "samples a 1 2 3", "samples a 1 0 1", "step a 1 70 5.5", "step a 1 71 5.25", "step a 2"]
    assert steps.parse("\n".join(lines)) == [Step("a", 1, 5.25, 2, frozenset({0, 1, 2, 3}))]


def test_the_samples_of_a_step_that_was_broken_off_are_left_out():
    assert steps.parse("samples a 1 0 1\nsamples b 1 2\nstep b 1 70 9\n") == [Step("b", 1, 9, 1, frozenset({2}))]


@pytest.mark.parametrize(
    ("numbers", "places"),
    [([], []), ([1, 2, 3], [0, 1, 2]), ([1, 2, 2], [0, 2]), ([1, 2, 3, 4, 2], [0, 4]), ([1, 2, 1, 2, 3], [2, 3, 4])],
)
def test_a_step_is_kept_unless_the_job_goes_back_on_it(numbers, places):
    assert [kept.time for kept in steps.kept([step(number, place) for place, number in enumerate(numbers)])] == places


RUNS = {
    "undisturbed, for two epochs": ([step(number + 1) for number in range(2 * SAMPLES // GLOBAL_BATCH)], True),
    "a wrong step that was repeated": ([step(1), step(2, size=1), step(2, round="b")], True),
    "a smaller batch": ([step(1), step(2, size=GLOBAL_BATCH - 1)], False),
    "other samples": ([step(1), step(2, first=0)], False),
    "a missing step": ([step(1), step(3)], False),
}


@pytest.mark.parametrize(("taken", "expected"), RUNS.values(), ids=RUNS)
def test_the_same_run_has_the_samples_of_the_full_size_in_each_kept_step(taken, expected):
    assert steps.is_the_same_run(taken) is expected


def test_a_pace_needs_enough_steps_of_one_round_on_all_nodes_since_the_change():
    taken = [step(number, 2 * number) for number in range(1, STEADY_STEPS + 2)]
    assert steps.steady_pace(taken, 8, since=0) == GLOBAL_BATCH / 2
    assert steps.steady_pace(taken, 8, since=2) is None
    assert steps.steady_pace(taken, 7, since=0) is None
    assert steps.steady_pace([*taken, step(9, 99, round="b")], 8, since=0) is None
    assert steps.steady_pace([], 8, since=0) is None


def test_one_slow_step_does_not_set_the_pace():
    taken = [step(1, 1), *(step(number, 50 + number) for number in range(2, STEADY_STEPS + 2))]
    assert steps.steady_pace(taken, 8, since=0) == GLOBAL_BATCH


def test_a_score_has_the_kept_steps_that_were_played_and_the_skipped_time_at_its_pace():
    trace = [Stretch(100, 8), Stretch(50, 4), Stretch(30, 2)]
    played = [Played(1000, 1010, pace=2), Played(1010, 1030, pace=1), Played(1030, 1031, pace=0)]
    before_the_trace, lost = step(1, 999), step(3, 1009)
    found = score(trace, played, [before_the_trace, step(2, 1005), lost, step(3, 1025, "b", size=10)])
    first = GLOBAL_BATCH + 90 * 2
    assert found.curve == [
        *((0, 0), (5, GLOBAL_BATCH), (10, GLOBAL_BATCH), (100, first)),
        *((115, first + 10), (120, first + 10), (150, first + 40)),
        *((151, first + 40), (180, first + 40)),
    ]
    assert found.share == pytest.approx((first + 40) / ((800 + 200 + 60) * BATCH / PASS_SECONDS))
    assert found.steady_share == pytest.approx((180 + 30) / ((720 + 120 + 58) * BATCH / PASS_SECONDS))
    assert (found.is_the_same_run, found.steps_lost, found.seconds_played) == (False, 1, 31)
