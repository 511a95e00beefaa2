"""Which workers hold the state of a job that resizes in place. The operator never drops the last of them by choice."""

from elasticjob.api.status import Worker
from elasticjob.controller.rules.job.plan import Plan
from elasticjob.protocol.records import REPORTS_STATE, Registration


def resizes_in_place(plan: Plan) -> bool:
    """Whether the job's script has been seen to keep its state between rounds."""
    view = plan.managed_view
    if view is None:
        return False
    reported = view.progress is not None and view.progress.in_place
    return reported or any(report.state_step is not None for report in view.registrations.values())


def holders(plan: Plan) -> set[str] | None:
    """The workers whose state is the latest. It is empty if none has any, and None if that can't be told now."""
    view = plan.managed_view
    if view is None:
        return None if plan.spec.managed else set()
    reports = _registrations(plan)
    if any(REPORTS_STATE in report.capabilities for report in reports.values()):
        held = {pod: (r.state_round, r.state_step) for pod, r in reports.items() if r.state_step is not None}
        if plan.status.round_has_stepped:  # members report only the step that they began at, which a spare may have too
            held = {pod: version for pod, version in held.items() if version[0] >= plan.status.round} or held
        _, latest_step = max(held.values(), default=(0, 0))
        return {pod for pod, (_, step) in held.items() if step >= latest_step}
    if view.progress is None or not view.progress.in_place:
        return set()
    # The first release's agents don't say. Their first member reports progress once the hand-over is done.
    return {worker.name for worker in plan.status.ranked_workers} if view.progress.round == plan.status.round else None


def can_do_without(plan: Plan, *workers: Worker) -> bool:
    """Whether dropping these, and those that are leaving anyway, is known to lose no state."""
    found, kept = holders(plan), {w.name for w in plan.status.staying_workers} - {w.name for w in workers}
    return found is not None and (not found or not found.isdisjoint(kept))


def holder_of_unsaved_state(plan: Plan) -> Worker | None:
    """One worker that says it has steps which no checkpoint has."""
    reports, found, saved = _registrations(plan), holders(plan) or set(), saved_step(plan) or 0
    candidates = (worker for worker in plan.status.workers if worker.name in found and worker.name in reports)
    return next((worker for worker in candidates if (reports[worker.name].state_step or 0) > saved), None)


def saved_step(plan: Plan) -> int | None:
    """The step of the newest checkpoint that any agent has reported, even one that has left since."""
    view = plan.managed_view
    reports = [*view.registrations.values(), *view.expired.values()] if view else []
    return max((report.saved_step for report in reports if report.saved_step is not None), default=None)


def _registrations(plan: Plan) -> dict[str, Registration]:
    known = plan.managed_view.registrations if plan.managed_view else {}
    return {worker.name: known[worker.name] for worker in plan.status.workers if worker.name in known}
