"""How much of a job's time went to training, as its status tells it.

Under Managed a stall runs from step to step, and hangs and repeated steps are lost too. Where no steps are seen, as
under Torchrun, the time that a restarted script takes to load counts as training, so the stall is a lower bound.
"""

from collections.abc import Iterable
from datetime import datetime

from elasticjob.api.job import ElasticJob
from elasticjob.api.spec import Spec
from elasticjob.api.status import Round, Status, TimeSpent
from elasticjob.api.terms import ConditionType, Verdict


def stall_before(entry: Round, spec: Spec) -> float:
    """The stall before that round: as it was measured, or else as the operator can estimate it."""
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
        spent.stall_seconds += stall_before(entry, spec) + (entry.hung_seconds or 0) + (entry.lost_work_seconds or 0)
    return spent


def time_spent(job: ElasticJob, now: datetime) -> TimeSpent:
    """The job's time from its first step until now, or until it ended, without suspensions."""
    status = job.status
    spent = add_up(status.earlier_rounds, status.history, job.spec, now)
    waiting = stalled = gap(status, now)
    if status.stalled_since:
        stalled = max(0.0, ((status.completion_time or now) - status.stalled_since).total_seconds())
        if awaits_its_stall(status):
            stalled -= stall_before(status.history[-1], job.spec)  # the estimate, which that includes
    before = status.before_first_step or TimeSpent()  # any job has to load once
    return TimeSpent(
        active_seconds=spent.active_seconds + waiting - before.active_seconds,
        stall_seconds=spent.stall_seconds + stalled - before.stall_seconds,
    )


def awaits_its_stall(status: Status) -> bool:
    """Whether the stall before the latest round is still going on."""
    return not status.round_has_stepped and status.history[-1].stall_seconds is None
