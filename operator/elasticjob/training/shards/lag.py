"""Chooses how many steps lie between two copies of the shards, from what a copy costs."""

import math
from collections import deque
from statistics import median

LEAST_STEPS = 10
_MOST_SHARE_OF_TIME = 0.05


class Lag:
    """Times the step in which the shards are copied against the others, so that all of a copy's cost counts."""

    def __init__(self, most_seconds: float) -> None:
        """`most_seconds` is the interval of checkpoints, which are written only at a copy."""
        self._most_seconds = most_seconds
        self.steps = LEAST_STEPS  # what this rank proposes
        self._wanted: deque[int] = deque(maxlen=3)
        self._durations: list[float] = []  # of the steps since the last copy began
        self._committed_at: float | None = None

    def begin_round(self) -> None:
        """Leaves the round's first copy unmeasured, because its step also compiles and warms up."""
        self._durations, self._committed_at = [], None

    def note_commit(self, now: float) -> None:
        if self._committed_at is not None:
            self._durations.append(now - self._committed_at)
            self._committed_at = now

    def note_copy(self, now: float) -> None:
        """Judges the previous copy, as another begins.

        The copy's step may also have evaluated. So the least of three counts, and the lag at most doubles.
        """
        if len(self._durations) > 1:
            with_copy, usual = self._durations[0], max(median(self._durations[1:]), 1e-6)
            self._wanted.append(math.ceil((with_copy - usual) / (_MOST_SHARE_OF_TIME * usual)))
            self.steps = int(max(LEAST_STEPS, min(*self._wanted, 2 * self.steps, self._most_seconds / usual)))
        self._durations, self._committed_at = [], now
