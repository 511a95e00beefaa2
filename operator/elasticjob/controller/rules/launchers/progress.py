"""Copies a Managed job's progress from its etcd to its status."""

from elasticjob.api.status import Progress
from elasticjob.controller.rules.job.plan import Plan
from elasticjob.protocol.records import FRAMEWORKS

PROGRESS_SECONDS = 10


def record(plan: Plan, at_once: bool = False) -> None:
    """Copies the reported step to the status, at a bounded rate, and the library's figures to the history."""
    reported, recorded = plan.managed_view and plan.managed_view.progress, plan.status.progress
    if not reported:
        return
    if reported.framework in FRAMEWORKS:
        plan.status.framework = reported.framework
    if reported.in_place and reported.round == plan.status.round and plan.status.history:
        latest = plan.status.history[-1]
        if latest.steps_lost is None:
            at_once, latest.steps_lost = True, reported.lost  # it may have gone back to a checkpoint
        if latest.stall_seconds is None and reported.stall_ms is not None:
            latest.stall_seconds = reported.stall_ms / 1000
        if recorded and (reported.steps, reported.total) == (recorded.step, recorded.total):
            return
    elif reported.in_place or reported.steps <= (recorded.step if recorded else 0):
        return
    at_once |= plan.status.open_round is None
    if recorded is None or at_once or plan.elapsed_since(recorded.time, PROGRESS_SECONDS):
        pace = _pace(plan, recorded, reported.steps) if recorded else None
        plan.status.progress = Progress(step=reported.steps, total=reported.total, time=plan.now, steps_per_second=pace)


def _pace(plan: Plan, recorded: Progress, step: int) -> float | None:
    """Steps a second. It is measured only within a round, and smoothed, because a report may be a second old."""
    current, seconds = plan.status.open_round, (plan.now - recorded.time).total_seconds()
    if current is None or recorded.time < current.start_time or seconds < PROGRESS_SECONDS or step <= recorded.step:
        return recorded.steps_per_second
    latest = (step - recorded.step) / seconds
    return float(f"{(latest + (recorded.steps_per_second or latest)) / 2:.3g}")
