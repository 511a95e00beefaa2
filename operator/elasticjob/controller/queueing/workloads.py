"""Brings a job's Workloads into line with its status. Quota is given back only when no pod uses it any more."""

import itertools
from collections import Counter
from collections.abc import Mapping

from elasticjob.api.status import Queue
from elasticjob.controller.planning.children import Child, Kind
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Phase, Readiness, Workload, WorkloadReport
from elasticjob.controller.queueing import quota

_MOST_WAITING = 32  # a job of 2,000 nodes must not fill the queue with requests that can't be met


def want_workloads(plan: Plan) -> None:
    """Asks for the Workloads that the status calls for, each with what Kueue is to know about its pods."""
    queue, workloads = plan.status.queue, plan.snapshot.workloads
    if not isinstance(workloads, Mapping):
        return
    wanted = dict.fromkeys([queue.workload, *_wanted_surplus(plan, queue, workloads)] if queue else [])
    in_use = {pod.workload for pod in plan.running_pods()}
    if not plan.finished:
        in_use |= {worker.workload for worker in plan.status.workers}
        for name in wanted:
            if name not in workloads:
                plan.want(Child(Kind.WORKLOAD, name))
    running = Counter(worker.workload for worker, pod in plan.workers_with_pods() if pod.phase is Phase.RUNNING)
    for name, workload in workloads.items():
        # Kueue never admits a finished one again.
        if name in in_use or (name in wanted and (plan.finished or not workload.is_finished)):
            plan.want(Child(Kind.WORKLOAD, name, _report(plan, workload, running[name], is_idle=name not in in_use)))


def _wanted_surplus(plan: Plan, queue: Queue, workloads: Mapping[str, Workload]) -> list[str]:
    """Returns the names of the surplus Workloads to have: those in use, other existing ones, and then new ones."""
    if plan.finished or not queue.admitted or plan.is_ending:
        return []
    used = dict.fromkeys(w.workload for w in plan.status.staying_workers if w.surplus and w.workload in workloads)
    if plan.has_outdated_agents:  # it gets no new pod
        return [*filter(None, used)]
    others = [workload for workload in quota.surplus_workloads(plan) if workload.name not in used]
    names = (f"{queue.workload}-{number}" for number in itertools.count(1))
    room = _MOST_WAITING - sum(not workload.is_admitted for workload in others)
    new = itertools.islice((name for name in names if name not in workloads), max(0, room))
    in_order = [*filter(None, used), *(workload.name for workload in others), *new]
    return in_order[: max(len(used), plan.spec.wanted_pods - queue.nodes)]


def _report(plan: Plan, workload: Workload, running: int, is_idle: bool) -> WorkloadReport:
    if workload.is_finished:
        return workload.report
    queue = plan.status.queue
    is_minimum = queue is not None and queue.admitted and queue.workload == workload.name
    workers = min(queue.nodes, workload.workers) if queue and is_minimum else workload.workers
    # While surplus pods stand in for a lost one, Kueue must not time the whole job out.
    is_ready = running >= workers or (is_minimum and plan.status.open_round is not None)
    return WorkloadReport(
        workload.readiness if plan.finished else _next_readiness(workload, is_ready),
        workers,
        release=is_idle and workload.holds_quota and workload.evicted_at is not None,
        finish=is_idle and plan.finished,
    )


def _next_readiness(workload: Workload, is_ready: bool) -> Readiness:
    """Returns the next PodsReady reason.

    Kueue has one timeout for pods that start, and another for those that recover.
    """
    if not workload.is_admitted:
        return workload.readiness if workload.holds_quota and workload.evicted_at else Readiness.WAITING
    if workload.readiness is Readiness.WAITING:
        return Readiness.STARTED if is_ready else Readiness.WAITING
    if not is_ready:
        return Readiness.RECOVERING
    return Readiness.RECOVERED if workload.readiness is Readiness.RECOVERING else workload.readiness
