"""Computes a job's goodput, the share of its time that went to training, from its status.

Under the Managed launcher a stall is measured from step to step, and hangs and repeated steps also count as lost. Where
no steps are reported, as under Torchrun, a restarted script's loading time counts as training, so the stall is a lower
bound.
"""

from collections.abc import Iterable
from datetime import datetime

from elasticjob.api.job import ElasticJob
from elasticjob.api.spec import Spec
from elasticjob.api.status import Round, Status, TimeSpent
from elasticjob.api.terms import ConditionType, Verdict


def stall_before(entry: Round, spec: Spec) -> float:
    """Returns the length of the stall before the round, in seconds. It is an estimate if none was measured."""
    if entry.stall_seconds is not None:
        return entry.stall_seconds
    # The previous round stopped when the node went silent, not when that was noticed.
    return entry.gap_seconds + (spec.heartbeat_timeout_seconds if entry.cause == Verdict.NODE_EVICTED else 0)


def gap(status: Status, now: datetime) -> float:
    """Returns how many seconds the job has been waiting for its next round."""
    ended = status.history[-1].end_time if status.history else None
    suspended = status.condition(ConditionType.SUSPENDED)
    if ended is None or suspended is None or suspended.status == "True":
        return 0.0
    return max(0.0, ((status.completion_time or now) - max(ended, suspended.last_transition_time)).total_seconds())


def add_up(before: TimeSpent | None, entries: Iterable[Round], spec: Spec, now: datetime) -> TimeSpent:
    """Returns the time in `before` plus the time of these rounds."""
    spent = before.model_copy() if before else TimeSpent()
    for entry in entries:
        seconds = entry.gap_seconds + ((entry.end_time or now) - entry.start_time).total_seconds()
        spent.active_seconds += seconds
        spent.node_seconds = (spent.node_seconds or 0) + seconds * entry.nodes
        spent.stall_seconds += stall_before(entry, spec) + (entry.hung_seconds or 0) + (entry.lost_work_seconds or 0)
    return spent


def time_spent(job: ElasticJob, now: datetime) -> TimeSpent:
    """Returns the job's time from its first step until now, or until it ended, without suspensions."""
    status = job.status
    spent = add_up(status.earlier_rounds, status.history, job.spec, now)
    waiting = stalled = gap(status, now)
    if status.stalled_since:
        stalled = max(0.0, ((status.completion_time or now) - status.stalled_since).total_seconds())
        if awaits_its_stall(status):
            stalled -= stall_before(status.history[-1], job.spec)  # add_up has already counted this estimate
    before = status.before_first_step or TimeSpent()  # left out, because every job has to load once
    return TimeSpent(
        active_seconds=spent.active_seconds + waiting - before.active_seconds,
        stall_seconds=spent.stall_seconds + stalled - before.stall_seconds,
        node_seconds=(spent.node_seconds or 0) + waiting * nodes_of(status) - (before.node_seconds or 0),
    )


def nodes_of(status: Status) -> int:
    """Returns the size of the latest round, at which a wait for the next one is counted."""
    return status.history[-1].nodes if status.history else 0


def awaits_its_stall(status: Status) -> bool:
    """Whether the stall before the latest round is still going on."""
    return not status.round_has_stepped and status.history[-1].stall_seconds is None
