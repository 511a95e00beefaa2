"""Finds the slow ranks, which the others wait for in every step."""

import math
from datetime import timedelta

from elasticjob.api.terms import Reason
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.view import ManagedView
from elasticjob.controller.progress import steps, suspects
from elasticjob.controller.progress.suspects import Diagnosis
from elasticjob.protocol.records import Pace

# A rank is slow if its extra time exceeds all three: a share of the median time, microseconds, and standard errors.
_LEAST_SHARE, _LEAST_EXCESS, _LEAST_ERRORS = 0.3, 5000, 4
_SAME_CAUSE_WITHIN = timedelta(hours=1)


@with_view
def report(plan: Plan, view: ManagedView) -> None:
    """Reports the ranks that spend much more time outside collectives than the median rank."""
    status = plan.status
    if not (status.open_round and status.round_has_stepped):
        return
    if not (paces := steps.paces(plan, view)):
        return
    paces.sort(key=lambda found: -found[1].busy)
    usual, before, findings = paces[len(paces) // 2][1], suspects.of_reason(plan, Reason.SLOW), []
    is_written = status.progress != plan.snapshot.job.status.progress  # new figures alone are not worth a write
    for pod, pace in paces:
        if is_slow(pace, usual, was_slow=pace.rank in before):
            kept = before[pace.rank].message if pace.rank in before and not is_written else None
            findings.append(Diagnosis(pod, pace.rank, kept or _describe(plan, pace, usual)))
    for suspect in suspects.replace(plan, Reason.SLOW, findings):
        plan.warn(Reason.SLOW, f"Pod {suspect.pod_name} on {suspect.node_name}: {suspect.message}")


def is_slow(pace: Pace, usual: Pace, was_slow: bool = False) -> bool:
    """Whether the rank is slower than `usual` by more than the threshold.

    For a rank that was already slow the threshold is halved, so that the result does not flap.
    """
    expected = _expected(pace, usual)
    least = max(_LEAST_SHARE * expected, _LEAST_EXCESS, _LEAST_ERRORS * math.hypot(pace.error, usual.error))
    return pace.busy - expected > (least / 2 if was_slow else least)


def _expected(pace: Pace, usual: Pace) -> float:
    """Returns the busy time to expect of this rank.

    A larger share of the batch raises it. A smaller share does not lower it, because a step has fixed costs.
    """
    return usual.busy * (max(1, pace.samples / usual.samples) if usual.samples else 1)


def _describe(plan: Plan, pace: Pace, usual: Pace) -> str:
    expected = _expected(pace, usual)
    part = "loading data" if pace.loading - usual.loading > (pace.busy - expected) / 2 else "computing"
    message = (
        f"Rank {pace.rank} is {pace.busy / max(1, expected):.1f} times as slow as the others, in {part}: "
        f"{pace.busy / 1000:,.0f} ms of a step outside collectives, against {expected / 1000:,.0f} ms."
    )
    if follows_the_rank(plan, pace.rank):
        message += " This rank was slow in another pod too, so the cause is in the script or the data."
    return message


def follows_the_rank(plan: Plan, rank: int) -> bool:
    """Whether that rank was slow in another pod too, so that its machine is not the cause."""
    known = suspects.of_reason(plan, Reason.SLOW).get(rank)
    since = known.since if known else plan.now
    return any(r.rank == rank and since - r.time < _SAME_CAUSE_WITHIN for r in plan.status.slow_replacements or ())
