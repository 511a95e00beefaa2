"""Whether the disturbed run was the same training: its batch, its rate, its samples and its weights.

Until its first change the disturbed run is a second undisturbed one. What differs there already is not deterministic,
and is not held against the script.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

from elasticjob.rehearsal.checks import advice, distances, samples
from elasticjob.rehearsal.checks.samples import Pairs
from elasticjob.rehearsal.result import Check, Finding, Verdict
from elasticjob.rehearsal.run import Run

_ROUNDING = 0.01  # the drift that another order of the gradients' sums may cause
_SAME_RUN = 1e-4  # and one that leaves no room for other samples
_NEED_NO_COUNT = ("ExponentialLR", "LambdaLR")  # the first goes on from the rate, and the second is often a constant


class Comparison:
    """Compares the steps that both runs have."""

    def __init__(self, run: Run, pairs: Pairs, before_changes: Pairs) -> None:
        self._run, self._pairs, self._control = run, pairs, before_changes
        self._drift = _drift(pairs)
        self._has_fixed_weights = _drift(before_changes) <= _SAME_RUN
        self._has_fixed_samples = not samples.difference(before_changes).steps
        self._draws = _draw_other_numbers(pairs)
        self._excuse = ""  # for weights that differ

    def findings(self, has_its_state: bool) -> Iterator[Finding]:
        """What merely follows from an earlier fault is left out, so that each finding names a cause."""
        found = [batch := self._batch(), self._rate()]
        if batch.verdict is Verdict.SAFE:
            found.append(self._samples())
        yield from found
        if not (self._has_fixed_weights and self._has_fixed_samples):
            what = "weights" if self._has_fixed_samples else "samples and the weights"
            message = f"The script is not deterministic: the {what} of two runs differed before any change."
            yield Finding(check=Check.DETERMINISM, verdict=None, message=message, advice=advice.SEED)
        elif has_its_state and all(finding.verdict is not Verdict.UNSAFE for finding in found):
            yield self._weights()

    def _batch(self) -> Finding:
        rows_agree = len(self._pairs[-1][0].contents) == len(self._pairs[-1][1].contents)
        if not (
            size := max(rows if rows_agree else loaded or rows for rows, loaded in (a.sizes for a, _ in self._pairs))
        ):
            message = "No `nn.Module` was called with a batch of tensors, so the batch and the samples were not seen."
            is_same = self._drift <= _ROUNDING
            return Finding(check=Check.BATCH, verdict=None if is_same else Verdict.UNKNOWN, message=message)
        odd = samples.other_batch(self._pairs)
        if not odd or self._drift <= _SAME_RUN:
            return Finding(check=Check.BATCH, verdict=Verdict.SAFE, message=f"It stayed at {size} samples.")
        if samples.other_batch(self._control):
            return Finding(check=Check.BATCH, verdict=None, message="It differed between two runs before any change.")
        sizes = (f"{len(step.contents)} on {step.first.ranks}" for step in odd)
        message = "A step's samples follow the number of nodes: {}, and {}.".format(*sizes)
        return self._unsafe(Check.BATCH, message, advice.BATCH)

    def _rate(self) -> Finding:
        odd = _other_rate(self._pairs)
        if not odd and (behind := _other_scheduler(self._pairs)) and not _other_scheduler(self._control):
            return self._unsafe(Check.RATE, f"{behind} The rate will differ when that next acts.", advice.RATE)
        if not odd:
            is_constant = all(wanted.first.rates == self._pairs[0][0].first.rates for wanted, _ in self._pairs)
            message = "It never changed in these steps." if is_constant else "It was the same at each step."
            return Finding(check=Check.RATE, verdict=Verdict.SAFE, message=message)
        if _other_rate(self._control):
            return Finding(check=Check.RATE, verdict=None, message="It differed between two runs before any change.")
        number, wanted, found = odd
        return self._unsafe(
            Check.RATE, f"At step {number} it was {found:.6g}, and undisturbed {wanted:.6g}.", advice.RATE
        )

    def _samples(self) -> Finding:
        def note(message: str) -> Finding:
            return Finding(check=Check.SAMPLES, verdict=None, message=message)

        found, pairs = samples.difference(self._pairs), self._pairs
        if not found.steps or self._drift <= _SAME_RUN:
            if any(set(a.contents) != set(b.contents) for a, b in pairs if a.is_whole and b.is_whole):
                self._excuse = "the same samples are augmented or padded in another way"
            return Finding(check=Check.SAMPLES, verdict=Verdict.SAFE, message="None was skipped or repeated.")
        if not self._has_fixed_samples:
            return note("Their order is random, so skipped and repeated ones can't be told.")
        if found.most_in_a_step < pairs[0][0].first.ranks and 4 * len(found.steps) <= len(pairs):
            self._excuse = "an epoch's last batch is padded or cut to fit the number of ranks"
            return note(
                f"A few differed, first in step {found.steps[0]}, as when a sampler pads an epoch's last batch."
            )
        if self._draws and not samples.have_indices(pairs) and not found.repeated:
            return note("They are drawn or changed at random with no DataLoader, so they can't be compared.")
        message = (
            f"From step {found.steps[0]} on, steps had other samples than undisturbed. "
            f"In {len(pairs)} steps, {found.skipped} were skipped and {found.repeated} were repeated."
        )
        return self._unsafe(Check.SAMPLES, message, advice.SAMPLES)

    def _weights(self) -> Finding:
        if self._drift <= _ROUNDING:
            message = f"After {len(self._pairs)} steps they are the undisturbed run's, but for rounding."
            return Finding(check=Check.WEIGHTS, verdict=Verdict.SAFE, message=message)
        message = f"After {len(self._pairs)} steps they differ by {self._drift:.0%} of how far they have moved"
        if self._pairs[-1][0].first.has_batch_norm:
            self._excuse = "BatchNorm normalizes each rank's share by itself"
        elif self._draws:
            self._excuse = "its steps draw random numbers, as dropout does, which depend on the ranks"
        if self._excuse:
            return Finding(check=Check.WEIGHTS, verdict=None, message=f"{message}. That is expected: {self._excuse}.")
        return self._unsafe(Check.WEIGHTS, f"{message}, with the same samples and rates.", advice.WEIGHTS)

    def _unsafe(self, check: Check, message: str, hint: str) -> Finding:
        return Finding(check=check, verdict=Verdict.UNSAFE, message=message, advice=advice.for_run(self._run, hint))


def _drift(pairs: Pairs) -> float:
    return distances.drift(pairs[0][0].weights_before, *(step.weights for step in pairs[-1]))


def _other_rate(pairs: Pairs) -> tuple[int, float, float] | None:
    """The first step at which the rates differ, and both of them."""
    for number, (one, other) in enumerate(pairs, start=1):
        for wanted, found in zip(one.first.rates, other.first.rates, strict=True):
            if not math.isclose(wanted, found, rel_tol=1e-6):
                return number, wanted, found
    return None


def _other_scheduler(pairs: Pairs) -> str | None:
    """A sentence about the first step at which one has counted otherwise."""
    for number, (one, other) in enumerate(pairs, start=1):
        for name, wanted in one.first.schedulers.items():
            if name not in _NEED_NO_COUNT and (found := other.first.schedulers.get(name, wanted)) != wanted:
                return f"At step {number} its {name} had counted to {found}, and undisturbed to {wanted}."
    return None


def _draw_other_numbers(pairs: Pairs) -> bool:
    """Whether the model draws, or most steps draw from a generator that is not in the same state in both runs."""
    states = [(wanted.first.generators, found.first.generators) for wanted, found in pairs]
    return pairs[-1][0].first.has_random_layers or any(
        2 * sum(one[kind] != later[kind] for (one, _), (later, _) in pairwise(states)) > len(states)
        and any(one[kind] != other[kind] for one, other in states)
        for kind in range(len(states[0][0]))
    )
