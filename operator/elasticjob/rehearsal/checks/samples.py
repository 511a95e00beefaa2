"""Checks whether two runs have trained on the same samples, step for step."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from elasticjob.rehearsal.recording import Step

Pairs = Sequence[tuple[Step, Step]]  # each undisturbed step, with the other run's step of the same number


class SampleDifference(NamedTuple):
    """How the second run's samples differ from the first's."""

    skipped: int
    repeated: int
    steps: list[int]  # the numbers, from 1, of the steps whose samples differ
    most_in_a_step: int


def difference(pairs: Pairs) -> SampleDifference:
    """Compares the two runs' samples, by their indices or by their contents, whichever agree better.

    Contents change with a random augmentation, and indices when each rank has a dataset of its own.
    """
    ways = [_difference(pairs, lambda step: step.contents)]
    if have_indices(pairs):
        ways.append(_difference(pairs, lambda step: step.indices or ()))
    return min(ways, key=lambda way: (len(way.steps), -way.repeated))


def have_indices(pairs: Pairs) -> bool:
    return all(step.indices is not None for pair in pairs for step in pair)


def other_batch(pairs: Pairs) -> tuple[Step, Step] | None:
    """Returns a pair of steps with different batch sizes, if most steps at some world size differ, and else None.

    A few may differ, because samplers pad an epoch's last batch.
    """
    by_size: dict[int, list[tuple[Step, Step]]] = {}
    for pair in pairs:
        if all(step.is_whole for step in pair):
            by_size.setdefault(pair[1].first.ranks, []).append(pair)
    for alike in by_size.values():
        odd = [pair for pair in alike if _differ_in_size(*pair)]
        if 2 * len(odd) > len(alike):
            return max(odd, key=lambda pair: len(pair[0].contents))
    return None


def _differ_in_size(one: Step, other: Step) -> bool:
    """Whether two steps' batch sizes differ by every measure, since each measure misleads for some scripts.

    Rows are not samples if time is the first dimension. A sample that pads a rank's empty share appears twice.
    """

    def measures(step: Step) -> tuple[int | None, ...]:
        return *step.sizes, len(set(step.contents)), sum(record.inputs.values for record in step.records)

    return all(a is None or a != b for a, b in zip(measures(one), measures(other), strict=True))


def _difference(pairs: Pairs, names: Callable[[Step], Iterable[Hashable]]) -> SampleDifference:
    wanted, found, steps, most = Counter[Hashable](), Counter[Hashable](), [], 0
    for number, (undisturbed, disturbed) in enumerate(pairs, start=1):
        one = set(names(undisturbed))
        other = set(names(disturbed)) if undisturbed.is_whole and disturbed.is_whole else one
        wanted.update(one)
        found.update(other)
        if one != other:
            steps.append(number)
            most = max(most, len(one - other), len(other - one))
    repeated = sum(max(0, count - max(1, wanted[name])) for name, count in found.items())
    return SampleDifference((wanted - found).total(), repeated, steps, most)
