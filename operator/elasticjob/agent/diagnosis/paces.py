"""Summarises the timings of a rank's recent steps. It does no I/O."""

from collections import deque
from collections.abc import Iterable
from statistics import fmean, median, quantiles

from elasticjob.agent.in_worker.reports import StepTimes
from elasticjob.protocol.records import Pace

_SECONDS = 30
_LEAST_SECONDS, _LEAST_STEPS, _MOST_STEPS = 4, 12, 10_000


class RecentSteps:
    """One rank's steps of the last half minute, or more if they are long.

    It gives medians, which the steps with a log, an evaluation or a checkpoint don't move.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._steps: deque[StepTimes] = deque(maxlen=_MOST_STEPS)

    def add(self, new: Iterable[StepTimes]) -> None:
        steps = self._steps
        steps.extend(new)
        while len(steps) > _LEAST_STEPS and steps[-1].ended_at - steps[0].ended_at > _SECONDS:
            steps.popleft()

    @property
    def usual_seconds(self) -> float:
        return median(step.seconds for step in self._steps) if self._steps else 0

    def pace(self) -> Pace | None:
        """Returns the median timings, or None until there are enough steps."""
        steps = self._steps
        if len(steps) < _LEAST_STEPS or sum(step.seconds for step in steps) < _LEAST_SECONDS:
            return None
        low, busy, high = quantiles(step.seconds - step.waiting for step in steps)
        error = (high - low) / len(steps) ** 0.5  # roughly the standard error of a median
        times = busy, median(step.loading for step in steps), median(step.waiting for step in steps), error
        busy, loading, waiting, error = (max(0, round(1e6 * seconds)) for seconds in times)
        return Pace(self._rank, busy, loading, waiting, error, round(100 * fmean(step.samples for step in steps)))
