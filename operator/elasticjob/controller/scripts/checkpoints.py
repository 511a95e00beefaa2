"""Records a Managed job's newest checkpoint, and warns when its checkpoints can't be relied on."""

from datetime import UTC, datetime

from elasticjob.api.status import Checkpoint, ResizeMode
from elasticjob.api.terms import ConditionType, Reason
from elasticjob.controller.membership import holders
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.text import headline
from elasticjob.controller.planning.view import ManagedView

_NOTICES = {"damaged": Reason.CHECKPOINT_DAMAGED, "foreign": Reason.RESUMED_FROM_OTHER_JOB}


@with_view
def record(plan: Plan, view: ManagedView) -> None:
    """Copies the newest checkpoint to the status, and gives an Event if a round has not resumed from the job's own."""
    status, reported = plan.status, view.checkpoint
    if reported and not (status.checkpoint and reported.round < status.checkpoint.round):
        status.checkpoint = Checkpoint(
            path=reported.path,
            step=reported.step,
            time=datetime.fromtimestamp(min(reported.time, 2**33), UTC),
            round=reported.round,
            folder=reported.folder or None,
        )
    if notice := view.notice:
        for entry in status.history:
            if entry.round == notice.round and entry.notice != (message := " ".join(notice.message.split())[:500]):
                entry.notice = message
                plan.warn(_NOTICES[notice.kind], message)
    if status.round_has_stepped:
        plan.clear_warning(ConditionType.SETTINGS_CHANGED)


@with_view
def report_problems(plan: Plan, view: ManagedView) -> None:
    """Sets CheckpointsFailing if a pod reports a storage problem, and clears it once a round's members report none."""
    # A suspended job's workers are off the roster, and are saving right now.
    pods = view.registrations if plan.is_suspended else [worker.name for worker in plan.status.ranked_workers]
    reports = {pod: view.registrations[pod] for pod in pods if pod in view.registrations}
    if troubled := next((pod for pod, report in reports.items() if report.storage_problem), None):
        message = f"Pod {troubled}: {headline(reports[troubled].storage_problem)}"
        plan.set_warning(ConditionType.CHECKPOINTS_FAILING, Reason.FOLDER_UNUSABLE, message)
    elif plan.spec.checkpoint_url and plan.status.saved and plan.status.resize_mode in (None, ResizeMode.AUTO):
        message = "The script saves by itself, and nothing of that goes to checkpointUrl."
        plan.set_warning(ConditionType.CHECKPOINTS_FAILING, Reason.NOT_UPLOADED, message)
    elif any(report.state_round == plan.status.round for report in reports.values()) or _is_restarted_and_steps(plan):
        plan.clear_warning(ConditionType.CHECKPOINTS_FAILING)


@with_view
def report_unsaved_steps(plan: Plan, view: ManagedView) -> None:
    """Warns if a suspension has lost steps, once the last agent has left."""
    progress = plan.status.progress
    if view.registrations or progress is None or not holders.resizes_in_place(plan):
        return
    saved = holders.saved_step(plan)
    if view.expired and (saved or 0) < progress.step:
        newest = "no checkpoint is known" if saved is None else f"its newest checkpoint is of step {saved}"
        problem = next((report.storage_problem for report in view.expired.values() if report.storage_problem), "")
        message = f"The job was suspended at step {progress.step}, and {newest}. {headline(problem)}"
        plan.set_warning(ConditionType.CHECKPOINTS_FAILING, Reason.STEPS_NOT_SAVED, message.strip())


def _is_restarted_and_steps(plan: Plan) -> bool:
    return plan.status.round_has_stepped and not (plan.is_suspended or holders.resizes_in_place(plan))
