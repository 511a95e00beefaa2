"""Which of a queued job's Workloads have room for a worker."""

from collections.abc import Mapping

from elasticjob.api.terms import Reason
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Problem, Workload


def surplus_workloads(plan: Plan) -> list[Workload]:
    """Those that go with the present minimum's, whose name theirs begin with. The admitted ones come first."""
    queue, workloads = plan.status.queue, plan.snapshot.workloads
    if not (queue and isinstance(workloads, Mapping)):
        return []
    own = (workload for name, workload in workloads.items() if name.startswith(f"{queue.workload}-"))
    return sorted(own, key=lambda w: (not w.is_admitted, not w.holds_quota, len(w.name), w.name))


def free_workloads(plan: Plan) -> list[str]:
    """The surplus ones that are admitted, and that no staying worker uses."""
    used = {worker.workload for worker in plan.status.staying_workers}
    return [w.name for w in surplus_workloads(plan) if w.is_admitted and w.name not in used]


def problem(plan: Plan) -> Problem | None:
    """Why the job has quota for fewer pods than it wants, if it has."""
    queue = plan.status.queue
    if queue is None or len(plan.status.staying_workers) >= plan.spec.wanted_nodes:
        return None
    if isinstance(plan.snapshot.workloads, Problem):
        return plan.snapshot.workloads
    if not (waiting := [workload for workload in surplus_workloads(plan) if not workload.is_admitted]):
        return None
    why = next((workload.why for workload in waiting if workload.why), "Kueue has not answered yet.")
    return Problem(Reason.WAITING_FOR_QUOTA, f"Further pods wait in queue {queue.name}: {why}", needs_a_person=False)
