"""Copies a Managed job's progress from its etcd to its status, and works out what each change has cost."""

from datetime import datetime

from elasticjob.api.spec import ResizePolicy
from elasticjob.api.status import Progress, RankPace, ResizeMode, Round
from elasticjob.api.terms import Reason
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.text import count
from elasticjob.controller.planning.view import ManagedView
from elasticjob.controller.progress import efficiency, losses, timeline
from elasticjob.protocol import records

PROGRESS_SECONDS = 10
_MOST_PACES = 64


@with_view
def record(plan: Plan, view: ManagedView) -> None:
    """Copies the reported step to the status, at a bounded rate, and the round's figures to the history."""
    _record(plan, view, at_once=False)


@with_view
def record_now(plan: Plan, view: ManagedView) -> None:
    """Does what `record` does, without the rate limit."""
    _record(plan, view, at_once=True)


def _record(plan: Plan, view: ManagedView, at_once: bool) -> None:
    status = plan.status
    if view.progress is None:
        return
    reported, recorded = view.progress, status.progress
    if reported.framework in records.FRAMEWORKS:
        status.framework = reported.framework
    status.accumulation = reported.accumulation
    status.resized_by = (ResizePolicy.IN_PLACE if reported.in_place else ResizePolicy.RESTART).value
    if reported.round != status.round or not status.history:  # a stale report, as from a node that was evicted
        return
    latest, stepped_at = status.history[-1], plan.after(-view.stepped_for)
    at_once |= _note_start(plan, latest, reported, stepped_at) or status.open_round is None
    if recorded and (reported.steps, reported.total) == (recorded.step, recorded.total):
        if latest.first_step_time == stepped_at:  # it has gone back, and just reached the same step again
            recorded.time = stepped_at
        return
    if recorded and status.round_has_stepped and latest.is_hung:
        timeline.end_hang(plan, stepped_at)
        at_once = True
    if recorded is None or at_once or _is_due(plan, recorded, stepped_at):
        status.progress = Progress(
            step=reported.steps,
            total=reported.total,
            time=stepped_at,
            steps_per_second=recorded and _pace(plan, recorded, reported.steps, stepped_at),
            loss=reported.loss,
            loss_history=losses.with_point(recorded.loss_history if recorded else None, reported.steps, reported.loss),
            ranks=_paces_of_ranks(plan, view) or (recorded and recorded.ranks),
        )
        efficiency.record(plan, is_first=recorded is None)


def paces(plan: Plan, view: ManagedView) -> list[tuple[str, records.Pace]]:
    """Returns the step timings that the latest round's ranks have reported, each with its pod's name."""
    return [(pod, pace) for pod, activity in activities(plan, view).items() for pace in activity.paces]


def activities(plan: Plan, view: ManagedView) -> dict[str, records.Activity]:
    """Returns the activity records of the latest round's members, by pod."""
    found = ((worker.name, view.activities.get(worker.name)) for worker in plan.status.ranked_workers)
    return {pod: activity for pod, activity in found if activity and activity.round == plan.status.round}


def _is_due(plan: Plan, recorded: Progress, stepped_at: datetime) -> bool:
    """Whether to write the progress now: 10 s of new steps have passed, or the last write is 11 s old."""
    is_later = timeline.between(recorded.time, stepped_at) >= PROGRESS_SECONDS
    return is_later or plan.elapsed_since(recorded.time, PROGRESS_SECONDS + 1)


def _note_start(plan: Plan, latest: Round, reported: records.Progress, stepped_at: datetime) -> bool:
    """Records the round's starting step, the steps that it lost, and the time of its first step.

    Returns True if the starting step or that time has changed.
    """
    status, before = plan.status, (latest.first_step, latest.first_step_time)
    if status.round_has_stepped and latest.first_step is None:
        return False  # the round began under an earlier release of the operator
    if reported.in_place or reported.resumed_from is not None:
        if reported.resumed_from == 0 < reported.lost and not latest.steps_lost:
            _warn_of_starting_over(plan, reported.lost, reported.in_place)
        latest.steps_lost = reported.lost
        latest.lost_work_seconds = round(reported.lost * _earlier_seconds_per_step(plan), 3) or None
    if reported.resumed_from is not None:
        latest.first_step = reported.resumed_from
    elif latest.first_step is None:
        latest.first_step = max(0, (status.progress.step if status.progress else 0) - reported.lost)
    if latest.first_step_time is None and (reported.steps > latest.first_step or reported.stall_ms is not None):
        timeline.note_first_step(plan, stepped_at, reported.stall_ms)
    return before != (latest.first_step, latest.first_step_time)


def _warn_of_starting_over(plan: Plan, lost: int, is_in_place: bool) -> None:
    status = plan.status
    way_out = "leave `resizePolicy` unset" if status.framework else "use the elasticjob library"
    advice = f"Save checkpoints to shared storage and load the newest, with the optimizer; or {way_out}."
    if is_in_place or status.resize_mode in (ResizeMode.SAME_RUN, ResizeMode.HELD):
        advice = "It had no whole checkpoint of a later step. Have it save more often."
    plan.warn(
        Reason.STARTED_OVER,
        f"The script's optimizer started again from step 0 in round {status.round}, so {count(lost, 'step')} must "
        f"be repeated. {advice}",
    )


def _earlier_seconds_per_step(plan: Plan) -> float:
    """Returns the step time of the latest earlier round that took enough steps to measure it, or 0."""
    for entry in reversed(plan.status.history[:-1]):
        if entry.last_step_time and (seconds := entry.seconds_per_step(entry.last_step or 0, entry.last_step_time)):
            return seconds
    return 0


def _pace(plan: Plan, recorded: Progress, step: int, stepped_at: datetime) -> float | None:
    """Returns the steps per second.

    It is measured only within a round, and smoothed, as a report may be a second old.
    """
    current, seconds = plan.status.open_round, (stepped_at - recorded.time).total_seconds()
    if recorded.steps_per_second == 0:
        return None
    if current is None or recorded.time < current.start_time or seconds < PROGRESS_SECONDS / 2 or step <= recorded.step:
        return recorded.steps_per_second
    latest = (step - recorded.step) / seconds
    return float(f"{(latest + (recorded.steps_per_second or latest)) / 2:.3g}")


def _paces_of_ranks(plan: Plan, view: ManagedView) -> list[RankPace]:
    found = sorted((pace for _, pace in paces(plan, view)), key=lambda pace: pace.busy)
    del found[_MOST_PACES // 2 : -_MOST_PACES // 2]
    return [
        RankPace(
            rank=pace.rank,
            computing_seconds=max(0, pace.busy - pace.loading) / 1e6,
            loading_seconds=pace.loading / 1e6,
            waiting_seconds=pace.waiting / 1e6,
        )
        for pace in sorted(found)
    ]
