"""Checks that the disturbed run had the same batch size, learning rate, samples, weights and checkpoints.

What also differs between two undisturbed runs is not counted as a fault, but keeps the script from being called safe.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

from elasticjob.rehearsal.checks import advice, rounding, samples
from elasticjob.rehearsal.checks.rounding import NEGLIGIBLE, Tolerance
from elasticjob.rehearsal.checks.samples import Pairs
from elasticjob.rehearsal.result import Check, Finding, Verdict
from elasticjob.rehearsal.run import RecordedRun

_NEEDS_NO_COUNT = "ExponentialLR"  # it computes each rate from the previous one
_MAY_NEED_NO_COUNT = "LambdaLR"  # its function may be a constant
_NAMED_TENSORS = 3


class RunComparison:
    """Compares the steps that led to the end of one round with the undisturbed run's."""

    def __init__(self, run: RecordedRun, pairs: Pairs, resumed_from: int, control: Pairs, tolerance: Tolerance) -> None:
        """Sets up the comparison. `control` pairs the steps of two undisturbed runs, and may be short or empty."""
        self._run, self._pairs, self._resumed_from = run, pairs, resumed_from
        self._control, self._tolerance = control, tolerance
        self._drift = rounding.drift(pairs)
        self._has_fixed_samples = not samples.difference(control).steps
        self._draws = _draw_other_numbers(pairs)
        self._excuse: tuple[str, str] | None = None  # a known cause of different weights, with its advice

    def findings(self) -> Iterator[Finding]:
        """Yields the findings of all checks, including those that only follow from an earlier one."""
        yield from (self._batch(), self._rate(), self._samples())
        is_first = self._pairs[0][1].first.optimizer == self._run.recording.optimizers[0]
        is_repeated = self._has_fixed_samples and rounding.is_deterministic(self._control)
        odd = rounding.unrepeatable(self._control, is_first) if is_repeated else []
        if odd or not is_repeated:
            what = "weights" if self._has_fixed_samples else "samples and the weights"
            where = f" in {_some(odd)}" if odd else ""
            message = f"The script is not deterministic: the {what} of two undisturbed runs differ{where}."
            yield Finding(check=Check.DETERMINISM, verdict=Verdict.UNKNOWN, message=message, advice=advice.SEED)
            return
        yield self._weights()
        yield from self._checkpoints()

    def _batch(self) -> Finding:
        rows_agree = len(self._pairs[-1][0].contents) == len(self._pairs[-1][1].contents)
        if not (
            size := max(rows if rows_agree else loaded or rows for rows, loaded in (a.sizes for a, _ in self._pairs))
        ):
            message = "No `nn.Module` was called with a batch of tensors, so the batch and the samples were not seen."
            return Finding(check=Check.BATCH, verdict=None, message=message)
        odd = samples.other_batch(self._pairs)
        if not odd or self._drift <= NEGLIGIBLE:
            return Finding(check=Check.BATCH, verdict=Verdict.SAFE, message=f"It stayed at {size} samples.")
        if samples.other_batch(self._control):
            return Finding(check=Check.BATCH, verdict=None, message="It differs between two undisturbed runs.")
        sizes = (f"{len(step.contents)} on {step.first.ranks}" for step in odd)
        message = "A step's samples follow the number of nodes: {}, and {}.".format(*sizes)
        return self._unsafe(Check.BATCH, message, advice.BATCH)

    def _rate(self) -> Finding:
        odd = _other_rate(self._pairs)
        if not odd and (behind := _other_scheduler(self._pairs)) and not _other_scheduler(self._control):
            name, message = behind
            if name == _MAY_NEED_NO_COUNT:
                message += " The rate will differ if that ever acts."
                hint = advice.for_run(self._run, advice.RATE)
                return Finding(check=Check.RATE, verdict=Verdict.UNKNOWN, message=message, advice=hint)
            return self._unsafe(Check.RATE, f"{message} The rate will differ when that next acts.", advice.RATE)
        if not odd:
            is_constant = all(wanted.first.rates == self._pairs[0][0].first.rates for wanted, _ in self._pairs)
            message = "It never changed in these steps." if is_constant else "It was the same at each step."
            return Finding(check=Check.RATE, verdict=Verdict.SAFE, message=message)
        if _other_rate(self._control):
            return Finding(check=Check.RATE, verdict=None, message="It differs between two undisturbed runs.")
        number, wanted, found = odd
        return self._unsafe(
            Check.RATE, f"At step {number} it was {found:.6g}, and undisturbed {wanted:.6g}.", advice.RATE
        )

    def _samples(self) -> Finding:
        def note(message: str) -> Finding:
            return Finding(check=Check.SAMPLES, verdict=None, message=message)

        found, pairs = samples.difference(self._pairs), self._pairs
        if not found.steps or self._drift <= NEGLIGIBLE:
            if any(set(a.contents) != set(b.contents) for a, b in pairs if a.is_whole and b.is_whole):
                self._excuse = "the same samples are augmented or padded in another way", advice.DRAWS
            return Finding(check=Check.SAMPLES, verdict=Verdict.SAFE, message="None was skipped or repeated.")
        if not self._has_fixed_samples:
            return note("Their order is random, so skipped and repeated ones can't be told.")
        is_few = found.most_in_a_step < pairs[0][0].first.ranks and 4 * len(found.steps) <= len(pairs)
        if is_few and self._splits_batches_anew:
            self._excuse = "an epoch's last batch is padded or cut to fit the number of ranks", advice.PADDING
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
        """Compares each tensor after every step, because a fault stands out from rounding most just after it begins."""
        each = list(rounding.differences(self._pairs))
        for number, tensors in enumerate(each[self._resumed_from :], start=self._resumed_from + 1):
            explained = self._tolerance.of_weights(number, tensors)
            if odd := {name: t for name, t in tensors.items() if t.distance > explained[name]}:
                name, worst = max(odd.items(), key=lambda item: item[1].share(item[1].distance))
                how = "trains in only one of the runs"
                if worst.moved and name in self._pairs[number - 1][1].first.tensors:
                    how = (
                        f"differs by {_percent(worst.share(worst.distance))} of how far it has moved, "
                        f"and rounding explains {_percent(worst.share(explained[name]))}"
                    )
                return self._other_weights(
                    f"After step {number} they differ in {len(odd)} of {len(tensors)} tensors: {name} {how}."
                )
        steps, share = f"After {len(self._pairs)} steps they", f"{_percent(self._drift)} of how far they have moved"
        if self._drift > rounding.MOST:
            message = f"{steps} differ by {share}. Rounding alone does as much here, and could hide a fault."
            return Finding(check=Check.WEIGHTS, verdict=Verdict.UNKNOWN, message=message, advice=advice.PRECISION)
        detail = f", which comes to {share}" if self._drift > NEGLIGIBLE else ""
        message = f"{steps} are the undisturbed run's, but for rounding{detail}."
        if loose := [name for name, tensor in each[-1].items() if tensor.exceeds(rounding.MOST)]:
            message += (
                f" Rounding comes to over {_percent(rounding.MOST)} in {_some(loose)}, "
                "as where the true gradient is zero, and could hide a fault there."
            )
        return Finding(check=Check.WEIGHTS, verdict=Verdict.SAFE, message=message)

    def _other_weights(self, message: str) -> Finding:
        if self._pairs[-1][0].first.has_batch_norm and self._splits_batches_anew:
            self._excuse = "BatchNorm normalizes each rank's share by itself", advice.BATCH_NORM
        elif self._draws:
            self._excuse = "its steps draw random numbers, which are others after a change", advice.DRAWS
        if not self._excuse:
            return self._unsafe(Check.WEIGHTS, f"{message} The samples and the rates were the same.", advice.WEIGHTS)
        cause, hint = self._excuse
        message += f" One cause is that {cause}, and that would hide any other."
        hint = hint if self._run.is_adapted else advice.for_run(self._run, hint)
        return Finding(check=Check.WEIGHTS, verdict=Verdict.UNKNOWN, message=message, advice=hint)

    def _checkpoints(self) -> Iterator[Finding]:
        """Compares the last checkpoint of this round that the undisturbed run also saved."""
        for number in range(len(self._pairs), self._resumed_from, -1):
            if found := rounding.deviations(*self._pairs[number - 1]):
                explained = self._tolerance.of_saved_tensors(self._pairs[number - 1][0])
                if odd := [name for name, deviation in found.items() if deviation > explained[name]]:
                    named = ", ".join(f"{name} by {_percent(found[name])}" for name in odd[:_NAMED_TENSORS])
                    message = f"Of the {len(found)} tensors saved after step {number}, {len(odd)} differ: {named}."
                    yield self._unsafe(Check.CHECKPOINTS, message, advice.SAVED_STATE)
                else:
                    message = f"The {len(found)} tensors of step {number} are the undisturbed run's."
                    yield Finding(check=Check.CHECKPOINTS, verdict=Verdict.SAFE, message=message)
                return

    @property
    def _splits_batches_anew(self) -> bool:
        """Whether a batch was split over another number of ranks. An adapter keeps the full size's split."""
        return not self._run.is_adapted and any(one.first.ranks != other.first.ranks for one, other in self._pairs)

    def _unsafe(self, check: Check, message: str, hint: str) -> Finding:
        return Finding(check=check, verdict=Verdict.UNSAFE, message=message, advice=advice.for_run(self._run, hint))


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED_TENSORS
    return ", ".join(names[:_NAMED_TENSORS]) + (f" and {more} more" if more > 0 else "")


def _other_rate(pairs: Pairs) -> tuple[int, float, float] | None:
    """Returns the first step at which the learning rates differ, with both rates, or None."""
    for number, (one, other) in enumerate(pairs, start=1):
        for wanted, found in zip(one.first.rates, other.first.rates, strict=False):
            if not math.isclose(wanted, found, rel_tol=1e-6):
                return number, wanted, found
    return None


def _other_scheduler(pairs: Pairs) -> tuple[str, str] | None:
    """Returns the class name of the first scheduler whose step count differs, with a message, or None."""
    for number, (one, other) in enumerate(pairs, start=1):
        for name, wanted in one.first.schedulers.items():
            if name != _NEEDS_NO_COUNT and (found := other.first.schedulers.get(name, wanted)) != wanted:
                return name, f"At step {number} its {name} had counted to {found}, and undisturbed to {wanted}."
    return None


def _draw_other_numbers(pairs: Pairs) -> bool:
    """Whether the model draws random numbers, or most steps use a generator whose state differs between the runs."""
    states = [(wanted.first.generators, found.first.generators) for wanted, found in pairs]
    return pairs[-1][0].first.has_random_layers or any(
        2 * sum(one[kind] != later[kind] for (one, _), (later, _) in pairwise(states)) > len(states)
        and any(one[kind] != other[kind] for one, other in states)
        for kind in range(len(states[0][0]))
    )
