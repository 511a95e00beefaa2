"""Maps each recorded step to its step number in the training.

A script does not say where it has resumed, but its weights show it: a round continues from the step that produced the
weights that it starts with.
"""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from elasticjob.protocol.recording import EMPTY
from elasticjob.rehearsal.checks import distances
from elasticjob.rehearsal.recording import Rounds, Step

_SAME_WEIGHTS = 0.1  # as a fraction of a typical step's update
_SAME_STATE = 0.01


@dataclass(frozen=True)
class RoundStart:
    """The beginning of a round that followed another."""

    last: Step  # of the round before
    first: Step
    reached: int  # the number of `last` in the training
    resumed_from: int | None  # None if no step produced these weights
    lost_state: list[str]  # the kinds of optimizer state that differ from those after that step


@dataclass(frozen=True)
class History:
    """One optimizer's steps and resumptions in a run."""

    lines: list[list[Step]]  # for each round, the steps that led to its last, without those that were lost
    resumptions: list[RoundStart]

    @property
    def steps(self) -> list[Step]:
        """The steps that led to the final weights."""
        return self.lines[-1]


def of(rounds: Rounds) -> History:
    """Builds an optimizer's history from its rounds, of which there must be at least one."""
    lines, resumptions = [rounds[0]], []
    for before, steps in pairwise(rounds):
        earlier = source_of(steps[0], lines)
        lost = _lost_state(steps[0], earlier[-1]) if earlier else []
        resumptions.append(
            RoundStart(before[-1], steps[0], len(lines[-1]), None if earlier is None else len(earlier), lost)
        )
        lines.append([*(earlier or ()), *steps])
    return History(lines, resumptions)


def source_of(step: Step, lines: list[list[Step]]) -> list[Step] | None:
    """Returns the prefix of one of `lines` that produced the weights that `step` began with, or None if none did."""
    distance_of = {
        known: [distances.between(step.weights_before, weights) for weights in (known.weights_before, known.weights)]
        for known in {known for line in lines for known in line}
    }
    # A script may change weights between two steps, and may save before or after it has.
    candidates = [
        (distance, line[: at + is_after])
        for line in lines
        for at, known in enumerate(line)
        for is_after, distance in enumerate(distance_of[known])
    ]
    nearest = min(distance for distance, _ in candidates)
    if not nearest <= _SAME_WEIGHTS * median(distances.between(s.weights_before, s.weights) for s in lines[0]):
        return None
    # Steps with a learning rate of zero leave the same weights.
    alike = [line for distance, line in candidates if distance == nearest]
    return max(alike, key=lambda line: (not _lost_state(step, line[-1] if line else None), len(line)))


def _lost_state(step: Step, source: Step | None) -> list[str]:
    """Returns the names of the optimizer state that differs between the end of `source` and the start of `step`.

    Every rank is checked, since a script may load its checkpoint on only one.
    """
    wanted, lost = source.state if source else {}, set()
    for found in filter(None, (record.state_before for record in step.records)):
        for name in found.keys() | wanted.keys():
            if not distances.is_near(found.get(name, found[EMPTY]), wanted.get(name, found[EMPTY]), _SAME_STATE):
                lost.add(name)
    return sorted(lost)
