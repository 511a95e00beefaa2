"""The history of the loss stays small, and covers the whole job."""

import itertools
import random

from elasticjob.controller.progress.losses import MOST_POINTS, with_point


def test_it_is_bounded_and_evenly_spread_however_long_the_job_runs():
    history, step, chance = None, 0, random.Random(0)
    for _ in range(20_000):
        history = with_point(history, step := step + chance.randint(8, 12), 1 / step)
        assert len(history.steps) <= MOST_POINTS
    gaps = [after - before for before, after in itertools.pairwise([0, *history.steps, step])]
    assert (len(history.steps) >= MOST_POINTS // 2, max(gaps) < step / 10) == (True, True)
    assert history.losses == [1 / step for step in history.steps]


def test_steps_that_were_lost_are_dropped_and_an_unknown_loss_adds_nothing():
    history = None
    for step, loss in ((10, 3.0), (20, 2.0), (30, 1.0), (15, None), (25, 1.5)):
        history = with_point(history, step, loss)
    assert (history.steps, history.losses) == ([10, 25], [3.0, 1.5])
