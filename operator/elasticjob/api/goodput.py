"""How much of a job's time went to training, as its status tells it.

Only the in-script library measures a stall from step to step. Without it, the time that a restarted script takes to
load counts as training, so the stall is a lower bound.
"""

from collections.abc import Iterable
from datetime import datetime

from elasticjob.api.job import ElasticJob
from elasticjob.api.spec import Spec
from elasticjob.api.status import Round, Status, TimeSpent
from elasticjob.api.terms import ConditionType, Verdict


def stall_before(entry: Round, spec: Spec) -> float:
    """The stall before that round: as the library measured it, or else as the operator can estimate it."""
    if entry.stall_seconds is not None:
        return entry.stall_seconds
    # The round before had stopped when the node went silent, not when that was noticed.
    return entry.gap_seconds + (spec.heartbeat_timeout_seconds if entry.cause == Verdict.NODE_EVICTED else 0)


def gap(status: Status, now: datetime) -> float:
    """How long the job has been waiting for its next round."""
    ended = status.history[-1].end_time if status.history else None
    suspended = status.condition(ConditionType.SUSPENDED)
    if ended is None or suspended is None or suspended.status == "True":
        return 0.0
    return max(0.0, ((status.completion_time or now) - max(ended, suspended.last_transition_time)).total_seconds())


def add_up(before: TimeSpent | None, entries: Iterable[Round], spec: Spec, now: datetime) -> TimeSpent:
    """The time spent `before`, plus that of these rounds."""
    spent = before.model_copy() if before else TimeSpent()
    for entry in entries:
        spent.active_seconds += entry.gap_seconds + ((entry.end_time or now) - entry.start_time).total_seconds()
        spent.stall_seconds += stall_before(entry, spec)
    return spent


def time_spent(job: ElasticJob, now: datetime) -> TimeSpent:
    """The job's time from the start of its first round until now, or until it ended, without suspensions."""
    spent, waiting = add_up(job.status.earlier_rounds, job.status.history, job.spec, now), gap(job.status, now)
    return TimeSpent(active_seconds=spent.active_seconds + waiting, stall_seconds=spent.stall_seconds + waiting)
