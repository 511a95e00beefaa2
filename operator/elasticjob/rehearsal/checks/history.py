"""Works out which step of the training each recorded step was.

A script does not say where it has resumed. But its weights do: a round goes on from the step that left those weights.
"""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from elasticjob.protocol.recording import EMPTY
from elasticjob.rehearsal.checks import distances
from elasticjob.rehearsal.recording import Rounds, Step

_SAME_WEIGHTS = 0.1  # of the length of a usual step
_SAME_STATE = 0.01


@dataclass(frozen=True)
class Resumption:
    """The beginning of a round that followed another."""

    last: Step  # of the round before
    first: Step
    reached: int  # the number of `last` in the training
    resumed_from: int | None  # None if no step left these weights
    lost_state: list[str]  # the kinds of the optimizer's state that differ from what that step left


@dataclass(frozen=True)
class History:
    """One optimizer's way through a run."""

    lines: list[list[Step]]  # for each round, the steps that led to its last, without those that were lost
    resumptions: list[Resumption]

    @property
    def steps(self) -> list[Step]:
        """Those that led to the final weights."""
        return self.lines[-1]


def of(rounds: Rounds) -> History:
    """It needs at least one round."""
    lines, resumptions = [rounds[0]], []
    for before, steps in pairwise(rounds):
        earlier = source_of(steps[0], lines)
        lost = _lost_state(steps[0], earlier[-1]) if earlier else []
        resumptions.append(
            Resumption(before[-1], steps[0], len(lines[-1]), None if earlier is None else len(earlier), lost)
        )
        lines.append([*(earlier or ()), *steps])
    return History(lines, resumptions)


def source_of(step: Step, lines: list[list[Step]]) -> list[Step] | None:
    """The beginning of one of these lines that leads to the weights with which the step began, if there is any."""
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
    # Steps at a rate of zero leave the same weights.
    alike = [line for distance, line in candidates if distance == nearest]
    return max(alike, key=lambda line: (not _lost_state(step, line[-1] if line else None), len(line)))


def _lost_state(step: Step, source: Step | None) -> list[str]:
    """On any rank, since a script may load its checkpoint on one alone."""
    wanted, lost = source.state if source else {}, set()
    for found in filter(None, (record.state_before for record in step.records)):
        for name in found.keys() | wanted.keys():
            if not distances.is_near(found.get(name, found[EMPTY]), wanted.get(name, found[EMPTY]), _SAME_STATE):
                lost.add(name)
    return sorted(lost)
