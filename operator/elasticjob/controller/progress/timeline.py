"""Records when a job trained, stalled, hung or was suspended. No other module writes the times of stalls and hangs.

The timeline is `status.history`, with `earlierRounds` as the sum of all before it, and `stalledSince` as the start of a
stall that is still going on. `api/goodput.py` computes goodput from it, for the metrics and the kubectl plugin.
"""

from datetime import datetime

from elasticjob.api import goodput
from elasticjob.api.status import Hang, Round, TimeSpent
from elasticjob.api.terms import Verdict
from elasticjob.controller.planning.plan import Plan

HISTORY_LENGTH = 20
_KEPT_HANGS = 3


def add_round(plan: Plan, entry: Round) -> None:
    """Adds the latest round to the job's totals, and appends the new round to the history."""
    status = plan.status
    status.healthy_seconds = round(healthy_seconds(plan))
    if status.progress:
        status.furthest_step = max(status.furthest_step or 0, status.progress.step)
    entry.gap_seconds = round(goodput.gap(status, plan.now), 3)
    status.history.append(entry)
    if len(status.history) > HISTORY_LENGTH:
        status.earlier_rounds = goodput.add_up(status.earlier_rounds, [status.history.pop(0)], plan.spec, plan.now)


def note_first_step(plan: Plan, stepped_at: datetime, measured_ms: int | None) -> None:
    """Records the latest round's first step, which ends the stall.

    `measured_ms` is the first member's measure of it.
    """
    status, latest, before = plan.status, plan.status.history[-1], plan.status.history[-2:][0]
    since, status.stalled_since, latest.first_step_time = status.stalled_since, None, stepped_at
    if latest.hangs:  # its slow start was reported as a hang, but that time is part of this stall
        latest.hangs[-1].seconds = 0
    # The member's measurement is exact, but is unusable if part of the stall was booked to a round without steps.
    if measured_ms is not None and (since is None or before.last_step_time == since):
        latest.stall_seconds = measured_ms / 1000
    elif since:
        latest.stall_seconds = (latest.stall_seconds or 0) + between(since, stepped_at)
    if status.before_first_step is None and since is None:
        status.before_first_step = goodput.add_up(status.earlier_rounds, status.history, plan.spec, stepped_at)


def begin_stall(plan: Plan) -> None:
    """Counts the time since an ended round's last step as lost, until another round takes one."""
    status, progress = plan.status, plan.status.progress
    if progress is None or not status.history or (ended := (latest := status.history[-1]).end_time) is None:
        return
    if latest.first_step is None and latest.verdict == Verdict.SUSPENDED:
        return  # it took no step, or an earlier release of the operator recorded it
    if status.round_has_stepped:
        if latest.last_step_time != progress.time:  # it may still take steps as it stops
            latest.last_step, latest.last_step_time = progress.step, progress.time
            if not plan.is_suspended:
                status.stalled_since = progress.time
    elif status.stalled_since and goodput.awaits_its_stall(status):
        latest.stall_seconds, status.stalled_since = between(status.stalled_since, ended), ended


def begin_hang(plan: Plan, message: str) -> None:
    """Counts the time since the open round's last step as lost, until it takes another."""
    status, current = plan.status, plan.status.history[-1]
    assert status.progress
    status.stalled_since = status.stalled_since or status.progress.time
    hang = Hang(time=status.stalled_since, step=status.progress.step, message=message)
    current.hangs = [*(current.hangs or ()), hang][-_KEPT_HANGS:]


def end_hang(plan: Plan, stepped_at: datetime) -> None:
    """Records the length of a hang that has ended by itself."""
    status, latest = plan.status, plan.status.history[-1]
    assert status.progress
    assert latest.hangs
    seconds = latest.hangs[-1].seconds = between(status.progress.time, stepped_at)
    latest.hung_seconds, status.stalled_since = round((latest.hung_seconds or 0) + seconds, 3), None


def suspend(plan: Plan) -> None:
    """Adds the wait that is going on to the job's totals, because no round will follow that could record it."""
    status = plan.status
    waited = stalled = goodput.gap(status, plan.now)
    if status.stalled_since:
        stalled, status.stalled_since = (plan.now - status.stalled_since).total_seconds(), None
        if goodput.awaits_its_stall(status):
            status.history[-1].stall_seconds, stalled = round(stalled, 3), 0
    if waited or stalled:
        spent = status.earlier_rounds = status.earlier_rounds or TimeSpent()
        spent.active_seconds += waited
        spent.stall_seconds += stalled
        spent.node_seconds = (spent.node_seconds or 0) + waited * goodput.nodes_of(status)


def resume(plan: Plan) -> None:
    """Counts the time from now as lost, if the job has trained before."""
    plan.status.stalled_since = plan.now if plan.status.progress else None


def succeed(plan: Plan) -> None:
    """Forgets an open stall, since what looked like a hang was the script's end."""
    plan.status.stalled_since = None


def fail(plan: Plan) -> None:
    """Resets the time of healthy training, because a failure is being counted."""
    plan.status.healthy_seconds = 0


def healthy_seconds(plan: Plan) -> float:
    """Returns the seconds spent on new steps since the last failure.

    Neither a hang nor repeated steps count, or a job that makes no progress would retry for ever.
    """
    status, progress = plan.status, plan.status.progress
    earlier = max(0, status.healthy_seconds)  # release 0.1 has stored negative ones
    if not status.history:
        return 0.0
    latest, failed_at = status.history[-1], status.last_failure and status.last_failure.time
    since, until, share = max(latest.start_time, failed_at or latest.start_time), latest.end_time or plan.now, 1.0
    if expects_steps(plan):
        first = latest.first_step or 0
        furthest = max(first, status.furthest_step or 0)
        if progress is None or progress.step <= furthest:
            return earlier
        until, share = min(until, progress.time), (progress.step - furthest) / (progress.step - first)
    return earlier + share * between(since, until)


def expects_steps(plan: Plan) -> bool:
    """Whether the job is expected to report steps. Some scripts use no optimizer that the agent can see."""
    return plan.status.progress is not None or plan.spec.failure_policy.progress_timeout_seconds is not None


def between(start: datetime, end: datetime) -> float:
    """Returns the seconds from `start` to `end`, rounded to milliseconds and never negative."""
    return round(max(0.0, (end - start).total_seconds()), 3)
