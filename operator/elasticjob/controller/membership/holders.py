"""Finds which workers hold the state of a job that resizes in place, so that no optional change drops the last one."""

from elasticjob.api.spec import ResizePolicy
from elasticjob.api.status import Worker
from elasticjob.controller.planning.plan import Plan
from elasticjob.protocol.records import Registration


def resizes_in_place(plan: Plan) -> bool:
    """Whether the job's script has been seen to keep its state between rounds."""
    view = plan.managed_view
    if view is None:
        return False
    reported = view.progress is not None and view.progress.in_place
    return reported or any(report.state_step is not None for report in view.registrations.values())


def may_keep_state(plan: Plan) -> bool:
    """Whether the job's pods may hold a state, as far as its status alone tells."""
    return plan.launcher.takes_orders and plan.status.round > 0 and plan.status.resized_by != ResizePolicy.RESTART


def unheard(plan: Plan) -> set[str]:
    """Returns the workers that may be the last holders, but have no current report in etcd.

    etcd may be unread, unreachable or new, or their leases may have expired. A missing report does not mean no state.
    """
    reports = _registrations(plan)
    if any(r.state_step is not None and r.state_round >= plan.status.round for r in reports.values()):
        return set()
    heard = plan.registrations
    return {w.name for w in plan.status.workers if w.name not in heard and _best_version(plan, w) is not None}


def holders(plan: Plan) -> set[str] | None:
    """Returns the workers that have the latest state: an empty set if none has any, and None if that is unknown now."""
    if unheard(plan):
        return None
    held = {pod: (r.state_round, r.state_step) for pod, r in _registrations(plan).items() if r.state_step is not None}
    if plan.status.round_has_stepped:  # members report only the step that they began at, which a spare may have too
        held = {pod: version for pod, version in held.items() if version[0] >= plan.status.round} or held
    _, latest_step = max(held.values(), default=(0, 0))
    return {pod for pod, (_, step) in held.items() if step >= latest_step}


def can_do_without(plan: Plan, *workers: Worker) -> bool:
    """Whether dropping these, and those that are leaving anyway, is known to lose no state."""
    if any(worker.is_member for worker in workers) and state_differs(plan):
        return False
    found, kept = holders(plan), {w.name for w in plan.status.staying_workers} - {w.name for w in workers}
    if found is None:
        return not any(worker.joined for worker in plan.status.workers if worker.name not in kept)
    return not found or not found.isdisjoint(kept)


def needs_time_to_save(plan: Plan, dropped: Worker) -> bool:
    """Whether a dropped worker may have a later state than all of the remaining workers."""
    version, reports = _best_version(plan, dropped), _registrations(plan).values()
    return version is not None and all(r.state_step is None or (r.state_round, r.state_step) < version for r in reports)


def busy_holders(plan: Plan) -> list[str]:
    """Returns the pods that hold the state and are still running the latest round, including dropped workers.

    Until a prepared round has taken a step, its members may still report the round that they have switched from.
    """
    status, reports = plan.status, plan.registrations
    is_switching = status.history and status.history[-1].preparation and not status.round_has_stepped
    rounds = (status.round - 1, status.round) if is_switching else (status.round,)
    return [pod for pod, r in reports.items() if r.running and r.round in rounds and r.state_step is not None]


def paused_holders(plan: Plan) -> list[str]:
    """Returns the paused pods whose state is unsharded and as recent as that of `busy_holders`, to within a step."""
    reports = plan.registrations
    latest = max((reports[pod].state_round for pod in busy_holders(plan)), default=0)
    whole = ((pod, r) for pod, r in reports.items() if r.state_step is not None and not r.state_is_sharded)
    return [pod for pod, report in whole if not report.running and report.state_round >= latest]


def holder_of_unsaved_state(plan: Plan) -> Worker | None:
    """Returns a worker that has steps which no checkpoint has, or None. A running holder always counts as one."""
    reports, found, saved = _registrations(plan), holders(plan) or set(), saved_step(plan) or 0
    held = ((w, reports[w.name]) for w in plan.status.workers if w.name in found and w.name in reports)
    return next((worker for worker, report in held if report.running or (report.state_step or 0) > saved), None)


def saved_step(plan: Plan) -> int | None:
    """Returns the step of the newest checkpoint that any agent has reported, even one that has left since."""
    view = plan.managed_view
    reports = [*view.registrations.values(), *view.expired.values()] if view else []
    return max((report.saved_step for report in reports if report.saved_step is not None), default=None)


def _best_version(plan: Plan, worker: Worker) -> tuple[int, int] | None:
    """Returns the round and step of the state that a worker has reported or may have, or None if it has none."""
    view = plan.managed_view
    report = (view.registrations.get(worker.name) or view.expired.get(worker.name)) if view else None
    if report:
        return None if report.state_step is None else (report.state_round, report.state_step)
    return (plan.status.round, 0) if may_keep_state(plan) and worker.joined else None


def _registrations(plan: Plan) -> dict[str, Registration]:
    known = plan.registrations
    return {worker.name: known[worker.name] for worker in plan.status.workers if worker.name in known}


def state_differs(plan: Plan) -> bool:
    """Whether some member of the latest round reports a part of the state that differs between ranks.

    Each member then has something that no other has, so the rules make no change that can be put off.
    """
    reports = plan.registrations
    return any(reports[w.name].differing_parts for w in plan.status.ranked_workers if w.name in reports)
