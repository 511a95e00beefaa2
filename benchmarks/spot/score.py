"""Puts a set-up's kept steps and skipped times on the trace's clock, and adds up their samples."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.spot import steps
from benchmarks.spot.steps import Step
from benchmarks.spot.traces import Stretch, Trace
from benchmarks.spot.workload import BATCH, PASS_SECONDS

Curve = list[tuple[float, float]]  # seconds of the trace, and the samples until then


class Played(NamedTuple):
    """The part of a stretch that was played, by the machine's clock, and the pace at which its rest is counted."""

    start: float
    end: float
    pace: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Score:
    curve: Curve
    share: float  # of what the nodes could give
    steady_share: float  # the same for the skipped times alone, which have no stall and no start
    is_the_same_run: bool
    steps_lost: int
    seconds_played: float


def limit(trace: Trace) -> Curve:
    """Returns what the nodes could give, if each did nothing but passes from its arrival to its loss."""
    curve = [(0.0, 0.0)]
    for seconds, nodes in trace:
        curve.append((curve[-1][0] + seconds, curve[-1][1] + seconds * nodes * BATCH / PASS_SECONDS))
    return curve


def score(trace: Trace, played: list[Played], taken: list[Step]) -> Score:
    kept, curve, skipped = steps.kept(taken), [(0.0, 0.0)], Trace()
    for stretch, part in zip(trace, played, strict=True):
        start, samples = curve[-1]
        for step in kept:
            if part.start < step.time <= part.end:
                curve.append((start + step.time - part.start, samples := samples + len(step.samples)))
        skipped.append(rest := Stretch(stretch.seconds - part.seconds, stretch.nodes))
        curve += [(start + part.seconds, samples), (start + stretch.seconds, samples + rest.seconds * part.pace)]
    steady_samples = sum(rest.seconds * part.pace for rest, part in zip(skipped, played, strict=True))
    return Score(
        curve,
        share=_share(curve[-1][1], trace),
        steady_share=_share(steady_samples, skipped),
        is_the_same_run=steps.is_the_same_run(taken),
        steps_lost=len(taken) - len(kept),
        seconds_played=sum(part.seconds for part in played),
    )


def _share(samples: float, trace: Trace) -> float:
    return samples and samples / limit(trace)[-1][1]
