"""Works out from the scripts' log which steps were taken, which were kept, and on which samples."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from benchmarks.spot.workload import GLOBAL_BATCH, SAMPLES

STEADY_STEPS = 3


@dataclass(frozen=True)
class Step:
    round: str
    number: int
    time: float  # at which the first process ended it
    processes: int  # that have ended it
    samples: frozenset[int]


def parse(log: str) -> list[Step]:
    """Returns the steps that any process has ended, in the order of their times.

    The lines are `samples ROUND STEP INDEX...` and `step ROUND STEP PID TIME`. The last may be unfinished.
    """
    samples = defaultdict[tuple[str, int], set[int]](set)
    ends = defaultdict[tuple[str, int], dict[str, float]](dict)
    for kind, name, number, *rest in map(str.split, log.split("\n")[:-1]):
        if kind == "samples":
            samples[name, int(number)].update(map(int, rest))
        else:
            ends[name, int(number)][rest[0]] = float(rest[1])
    steps = (Step(*key, min(times.values()), len(times), frozenset(samples[key])) for key, times in ends.items())
    return sorted(steps, key=lambda step: step.time)


def kept(steps: list[Step]) -> list[Step]:
    """Leaves out each step that the job later went back on."""
    found: list[Step] = []
    for step in steps:
        while found and found[-1].number >= step.number:
            found.pop()
        found.append(step)
    return found


def is_the_same_run(steps: list[Step]) -> bool:
    """Returns whether the kept steps are 1, 2, 3 and so on, each with the samples that it has at the full size."""
    return all(
        step.number == place + 1
        and step.samples == {index % SAMPLES for index in range(place * GLOBAL_BATCH, (place + 1) * GLOBAL_BATCH)}
        for place, step in enumerate(kept(steps))
    )


def steady_pace(steps: list[Step], nodes: int, since: float) -> float | None:
    """Returns the samples per second, once the latest round has taken enough steps on all those nodes.

    It is a median, because whatever happens once in these few steps would otherwise count for the whole stretch.
    """
    latest = [step for step in steps if step.time > since and step.round == steps[-1].round and step.processes == nodes]
    if len(latest) <= STEADY_STEPS:
        return None
    return median(len(b.samples) / (b.time - a.time) for a, b in pairwise(latest[-STEADY_STEPS - 1 :]))
