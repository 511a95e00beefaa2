"""Finds which of a job's Kueue Workloads have room for a worker."""

from collections.abc import Mapping
from datetime import datetime

from elasticjob.api.terms import Reason
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Problem, Workload


def surplus_workloads(plan: Plan) -> list[Workload]:
    """Returns the job's surplus Workloads, admitted ones first. Their names begin with that of its main Workload."""
    queue, workloads = plan.status.queue, plan.snapshot.workloads
    if not (queue and isinstance(workloads, Mapping)):
        return []
    own = (workload for name, workload in workloads.items() if name.startswith(f"{queue.workload}-"))
    return sorted(own, key=lambda w: (not w.is_admitted, not w.holds_quota, len(w.name), w.name))


def free_workloads(plan: Plan) -> list[str]:
    """Returns the names of the admitted surplus Workloads that are unused, or used only by a leaving worker."""
    used = {worker.workload for worker in plan.status.staying_workers}
    return [w.name for w in surplus_workloads(plan) if w.is_admitted and w.name not in used]


def wanted_back_since(plan: Plan, earliest: datetime) -> datetime | None:
    """Returns since when Kueue has wanted the quota of a pod that is not yet deleted, or None if it wants none.

    The result is never before `earliest`, which also stands for the time at which a Workload was deleted.
    """
    if not isinstance(workloads := plan.snapshot.workloads, Mapping):
        return None
    used = (workloads.get(pod.workload) for pod in plan.running_pods() if pod.workload and not pod.deleting)
    lost = (workload for workload in used if not (workload and workload.is_admitted))
    return min((max(earliest, w.evicted_at) if w and w.evicted_at else earliest for w in lost), default=None)


def problem(plan: Plan) -> Problem | None:
    """Returns why the job has quota for fewer pods than it wants, or None if it does not lack quota."""
    queue = plan.status.queue
    if queue is None or len(plan.status.staying_workers) >= plan.spec.wanted_nodes:
        return None
    if isinstance(plan.snapshot.workloads, Problem):
        return plan.snapshot.workloads
    if not (waiting := [workload for workload in surplus_workloads(plan) if not workload.is_admitted]):
        return None
    why = next((workload.why for workload in waiting if workload.why), "Kueue has not answered yet.")
    return Problem(Reason.WAITING_FOR_QUOTA, f"Further pods wait in queue {queue.name}: {why}", needs_a_person=False)
