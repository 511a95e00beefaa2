"""Estimates how far rounding may have moved a run's weights from the undisturbed run's.

Another number of ranks sums the gradients in another order. How much of that error reaches the weights depends on the
dtype, the optimizer, the model and the number of steps, and no formula covers all of those. So only a very small
difference is accepted outright. A larger one is compared with a control run, whose gradients have more noise than
rounding causes.
"""

import functools
from collections.abc import Sequence
from itertools import accumulate
from statistics import median

from elasticjob.protocol.recording import Fingerprint
from elasticjob.rehearsal.checks import distances
from elasticjob.rehearsal.checks.samples import Pairs
from elasticjob.rehearsal.recording import Step

NEGLIGIBLE = 1e-4  # in 60 steps, float32 usually drifts by 2e-7, and gradients that are off by 0.5% by 5e-3
MOST = 0.02  # a drift above this could hide a fault, even if rounding explains it
_MARGIN = 4  # over the control run
_FIRST_STEPS, _FIRST_STEPS_MARGIN = 8, 10


def drift(pairs: Pairs) -> float:
    """Returns how far the two runs' weights differ after the last step, as a fraction of how far they have moved."""
    return distances.drift(pairs[0][0].weights_before, *(step.weights for step in pairs[-1]))


def is_deterministic(pairs: Pairs) -> bool:
    """Whether two undisturbed runs agree in their first steps, before noise has had time to grow."""
    first = pairs[:_FIRST_STEPS]
    return not first or drift(first) <= max(_FIRST_STEPS_MARGIN * first[-1][0].first.noise, _resolution(first))


class Tolerance:
    """The differences that rounding can explain at each step. `control` is empty if there is no control run."""

    def __init__(self, control: Pairs) -> None:
        self._control = control

    def of_weights(self, pairs: Pairs) -> float:
        """Returns the largest drift that is allowed after the last of these steps."""
        measured = self._drifts[: len(pairs)][-1] if self._control else 0
        return max(NEGLIGIBLE, _resolution(pairs), _MARGIN * measured)

    def of_saved_tensors(self, step: Step) -> dict[str, float]:
        """Returns the largest deviation allowed for each tensor that the undisturbed run saved after that step."""
        measured = next((deviations(step, other) for one, other in self._control if one is step), {})
        usual = median(measured.values() or [0])
        return {name: max(NEGLIGIBLE, _MARGIN * max(usual, measured.get(name, 0))) for name in step.saved}

    @functools.cached_property
    def _drifts(self) -> list[float]:
        """The control run's largest drift up to each step."""
        return list(accumulate((drift(self._control[: at + 1]) for at in range(len(self._control))), max))


def deviations(wanted: Step, found: Step) -> dict[str, float]:
    """Returns the deviation of each tensor that both runs saved after that step.

    If several have the same name, each is compared with its nearest match.
    """

    def worst(ones: Sequence[Fingerprint], others: Sequence[Fingerprint]) -> float:
        return max(min(distances.deviation(one, other) for other in others) for one in ones)

    return {name: worst(ones, found.saved[name]) for name, ones in wanted.saved.items() if name in found.saved}


def _resolution(pairs: Pairs) -> float:
    return distances.resolution(pairs[0][0].weights_before, pairs[-1][0].weights, pairs[-1][0].first.epsilon)
