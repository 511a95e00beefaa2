"""Estimates how far rounding may have moved a run's weights from the undisturbed run's.

Another number of ranks sums the gradients in another order. How much of that error reaches the weights depends on the
dtype, the optimizer, the model and the number of steps, and no formula covers all of those. So only a very small
difference is accepted outright. A larger one is compared with a control run, whose gradients have more noise than
rounding causes. Each tensor is compared by itself, because Adam amplifies rounding in those whose true gradient is
zero, and a tolerance that suits those would hide a fault in any other.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from statistics import median, median_low
from typing import NamedTuple

from elasticjob.protocol.recording import Fingerprint
from elasticjob.rehearsal.checks import distances
from elasticjob.rehearsal.checks.samples import Pairs
from elasticjob.rehearsal.recording import Step

NEGLIGIBLE = 1e-4  # in 60 steps, float32 usually drifts by 2e-7, and gradients that are off by 0.5% by 5e-3
MOST = 0.02  # a drift above this could hide a fault, even if rounding explains it
_MARGIN = 4  # over the control run
_CHANCE = 3  # widens the margin for a tensor of few values, whose difference in one run may be small by chance
_FIRST_STEPS, _FIRST_STEPS_MARGIN = 8, 10


class TensorDifference(NamedTuple):
    """The difference between two runs in one tensor after one step. Its lengths are root mean squares."""

    distance: float
    moved: float  # the furthest that the undisturbed run's tensor has been from its start
    resolution: float  # one unit in the last place
    values: int  # how many were sampled

    def share(self, distance: float) -> float:
        """Returns a distance as a fraction of how far the tensor has moved."""
        return distance / self.moved if self.moved else math.inf if distance else 0

    def exceeds(self, share: float) -> bool:
        return self.distance > max(share * self.moved, self.resolution)


def differences(pairs: Pairs) -> Iterator[dict[str, TensorDifference]]:
    """Yields the difference in each tensor after each step. It is infinite if only one run trains the tensor."""
    starts: dict[str, Fingerprint] = {}
    moved: dict[str, float] = {}
    for one, other in pairs:
        starts = one.by_tensor(one.weights_before) | starts
        found, each = other.by_tensor(other.weights), {}
        for name, wanted in one.by_tensor(one.weights).items():
            moved[name] = max(moved.get(name, 0), distances.gap(starts[name], wanted))
            distance = distances.gap(wanted, found[name]) if name in found else math.inf
            resolution = one.first.epsilon * distances.gap(wanted, [0] * len(wanted))
            each[name] = TensorDifference(distance, moved[name], resolution, len(wanted))
        yield each | {name: TensorDifference(math.inf, 0, 0, len(found[name])) for name in found.keys() - each.keys()}


def drift(pairs: Pairs) -> float:
    """Returns how far the two runs' weights differ after the last step, as a fraction of how far they have moved."""
    return distances.drift(pairs[0][0].weights_before, *(step.weights for step in pairs[-1]))


def is_deterministic(pairs: Pairs) -> bool:
    """Whether two undisturbed runs agree in their first steps, before noise has had time to grow."""
    first = pairs[:_FIRST_STEPS]
    return not first or drift(first) <= max(_FIRST_STEPS_MARGIN * first[-1][0].first.noise, _resolution(first))


def unrepeatable(pairs: Pairs, is_first_optimizer: bool) -> list[str]:
    """Returns the tensors in which two undisturbed runs differ at the start, or after the first update.

    The control run's difference in those is not rounding. Until that update, even a gradient that is only rounding is
    the same in both runs. That does not hold for a further optimizer, whose gradients may follow the first's update.
    """
    if not pairs:
        return []
    wanted, found = (step.by_tensor(step.weights_before) for step in pairs[0])
    odd = [name for name in wanted if not distances.is_near(found.get(name, []), wanted[name], NEGLIGIBLE)]
    if odd or not is_first_optimizer:
        return odd
    first = next((each for each in differences(pairs) if any(tensor.moved for tensor in each.values())), {})
    most = max(MOST, _FIRST_STEPS_MARGIN * pairs[0][0].first.noise)
    return [name for name, tensor in first.items() if tensor.exceeds(most)]


class Tolerance:
    """The differences that rounding can explain at each step. `control` is empty if there is no control run."""

    def __init__(self, control: Pairs) -> None:
        self._control = control

    def of_weights(self, number: int, tensors: dict[str, TensorDifference]) -> dict[str, float]:
        """Returns the largest distance that is allowed in each tensor after the step with that number."""
        # The noise needs a few updates to change how sums are rounded, which another size does at once.
        quiet_steps = sum(not any(each.values()) for each in self._distances)
        measured = self._distances[: max(number, quiet_steps + _FIRST_STEPS)][-1] if self._control else {}
        usual_share = median_low([measured.get(name, 0) / t.moved for name, t in tensors.items() if t.moved] or [0])

        def allowed(tensor: TensorDifference, in_control_run: float) -> float:
            margin = _MARGIN * (1 + _CHANCE / tensor.values)
            share = max(NEGLIGIBLE, _MARGIN * usual_share)
            return max(tensor.resolution, share * tensor.moved, margin * in_control_run)

        return {name: allowed(tensor, measured.get(name, 0)) for name, tensor in tensors.items()}

    def of_saved_tensors(self, step: Step) -> dict[str, float]:
        """Returns the largest deviation allowed for each tensor that the undisturbed run saved after that step."""
        measured = next((deviations(step, other) for one, other in self._control if one is step), {})
        usual = median(measured.values() or [0])
        return {name: max(NEGLIGIBLE, _MARGIN * max(usual, measured.get(name, 0))) for name in step.saved}

    @functools.cached_property
    def _distances(self) -> list[dict[str, float]]:
        """The control run's largest distance in each tensor, up to each step."""
        largest: list[dict[str, float]] = [{}]
        for tensors in differences(self._control):
            before, finite = largest[-1], {name: t.distance for name, t in tensors.items() if t.distance < math.inf}
            largest.append(before | {name: max(before.get(name, 0), distance) for name, distance in finite.items()})
        return largest[1:]


def deviations(wanted: Step, found: Step) -> dict[str, float]:
    """Returns the deviation of each tensor that both runs saved after that step.

    If several have the same name, each is compared with its nearest match.
    """

    def worst(ones: Sequence[Fingerprint], others: Sequence[Fingerprint]) -> float:
        return max(min(distances.deviation(one, other) for other in others) for one in ones)

    return {name: worst(ones, found.saved[name]) for name, ones in wanted.saved.items() if name in found.saved}


def _resolution(pairs: Pairs) -> float:
    return distances.resolution(pairs[0][0].weights_before, pairs[-1][0].weights, pairs[-1][0].first.epsilon)
