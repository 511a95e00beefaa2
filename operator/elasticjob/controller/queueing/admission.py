"""Lets Kueue decide whether a job runs, and on how many nodes.

Kueue admits and evicts only whole Workloads. So the job has one for its minimum and its etcd, and one of low priority
for each further pod. Without the first, the job is suspended. Without one of the others, it shrinks.
"""

import hashlib
from collections.abc import Mapping

from elasticjob.api import validation
from elasticjob.api.job import DEFAULT_QUEUE, QUEUE_LABEL
from elasticjob.api.status import Queue
from elasticjob.api.terms import ConditionType, Reason
from elasticjob.controller import lifecycle
from elasticjob.controller.membership import holders, roster, sizing
from elasticjob.controller.membership.roster import Why, give_notice
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Problem, Workload
from elasticjob.controller.planning.text import count
from elasticjob.controller.queueing import quota


def follow(plan: Plan) -> None:
    """Puts the job in its queue, and records whether that has admitted it."""
    status = plan.status
    if plan.spec.suspend:
        status.queue = None
    elif not lifecycle.is_active(plan):  # a running job ignores changes to its queue label
        _choose_queue(plan)
    if status.queue is None:
        plan.clear_warning(ConditionType.ADMITTED)
        return
    if isinstance(workloads := plan.snapshot.workloads, Mapping):
        _follow_minimum(plan, status.queue, workloads)
    _report(plan, status.queue)


def add_surplus(plan: Plan) -> None:
    """Adds a worker for each surplus Workload that Kueue has admitted, and that no worker uses."""
    for workload in quota.free_workloads(plan)[: sizing.room(plan)]:
        roster.add(plan, surplus=True, workload=workload)


def give_quota_back(plan: Plan) -> None:
    """Removes each surplus worker whose Workload was evicted or deleted, as a planned change.

    After an eviction, the last holder or a worker of a job that is ending gets checkpointGraceSeconds first.
    """
    if not (plan.status.queue and isinstance(workloads := plan.snapshot.workloads, Mapping)):
        return
    for worker in plan.status.staying_workers:
        workload = workloads.get(worker.workload or "")
        if not worker.surplus or (workload and workload.is_admitted):
            continue
        is_needed = worker.joined and (plan.is_ending or not holders.can_do_without(plan, worker))
        since = workload.evicted_at if workload else None
        if not (is_needed and since) or plan.elapsed_since(since, plan.spec.grace_seconds):
            why = _why_lost(workload)
            plan.note(Reason.QUOTA_RECLAIMED, f"Removing pod {worker.name}. {why}")
            give_notice(plan, [worker], Why.RECLAIMED, why[:500])


def _choose_queue(plan: Plan) -> None:
    """Records the job's queue and names a Workload for its minimum. An edit while it waits gives it a new Workload."""
    status, job = plan.status, plan.snapshot.job
    name, is_on_pods = job.metadata.labels.get(QUEUE_LABEL), QUEUE_LABEL in plan.spec.template_metadata("labels")
    name = name or (DEFAULT_QUEUE if plan.snapshot.is_for_default_queue else None)
    # If Workloads are unavailable, a job whose pod template also has the queue label can still run without its own.
    if not name or (is_on_pods and isinstance(plan.snapshot.workloads, Problem)):
        status.queue = None
        return
    revision, nodes = _revision(plan), plan.spec.fewest_nodes
    if status.queue is None or (status.queue.name, status.queue.revision, status.queue.nodes) != (
        name,
        revision,
        nodes,
    ):
        status.times_queued = (status.times_queued or 0) + 1
        workload = job.child_name(f"quota-{status.times_queued}")
        status.queue = Queue(name=name, workload=workload, nodes=nodes, revision=revision)


def _revision(plan: Plan) -> str:
    labels = sorted(item for item in plan.snapshot.job.metadata.labels.items() if item[0].startswith("kueue."))
    return hashlib.sha256(repr([validation.revision(plan.spec), labels]).encode()).hexdigest()[:10]


def _follow_minimum(plan: Plan, queue: Queue, workloads: Mapping[str, Workload]) -> None:
    minimum, record = workloads.get(queue.workload), plan.status.rendezvous
    if not queue.admitted:
        # The last etcd has to go first, or it would run on quota that the job has given back.
        if minimum and minimum.is_admitted and record is None:
            queue.admitted, queue.nodes = True, minimum.workers
            plan.note(Reason.ADMITTED, f"Queue {queue.name} has admitted {count(queue.nodes, 'node')}.")
    elif not (minimum and minimum.is_admitted):
        queue.admitted = False
        plan.warn(Reason.QUOTA_RECLAIMED, f"Stopping the job, to queue it again. {_why_lost(minimum)}")
    elif plan.is_edited:
        queue.admitted = False
    elif _lacks_raised_minimum(plan, queue):
        queue.admitted = False
        plan.warn(Reason.QUEUED, f"Queueing the job again, for its new minimum of {plan.spec.fewest_nodes} nodes.")
    else:  # a Workload can give pods up, but never take more
        using = sum(pod.workload == queue.workload for pod in plan.running_workers())
        queue.nodes = min(queue.nodes, max(using, plan.spec.wanted_pods, plan.spec.fewest_nodes))


def _lacks_raised_minimum(plan: Plan, queue: Queue) -> bool:
    """Whether minNodes was raised beyond the job's quota. The job must not hold that quota while it waits for more."""
    admitted = sum(workload.is_admitted for workload in quota.surplus_workloads(plan))
    return plan.status.open_round is None and queue.nodes + admitted < plan.spec.fewest_nodes


def _why_lost(workload: Workload | None) -> str:
    if workload is None:
        return "Its Workload was deleted."
    return f"Kueue has taken Workload {workload.name} back: {workload.why or 'it gives no reason'}"


def _report(plan: Plan, queue: Queue) -> None:
    if queue.admitted:
        plan.set_condition(ConditionType.ADMITTED, True, Reason.ADMITTED, f"Queue {queue.name} has admitted the job.")
        return
    why = why_not_admitted(plan, queue)
    if plan.set_condition(ConditionType.ADMITTED, False, why.reason, why.message):
        (plan.warn if why.needs_a_person else plan.note)(why.reason, why.message)


def why_not_admitted(plan: Plan, queue: Queue) -> Problem:
    workloads = plan.snapshot.workloads
    if isinstance(workloads, Problem):
        return workloads
    minimum = (workloads or {}).get(queue.workload)
    if minimum is None and plan.snapshot.refusal:
        return Problem(Reason.QUEUE_UNAVAILABLE, f"The job's Workload was refused: {plan.snapshot.refusal.message}")
    why = minimum.why if minimum and minimum.why else "Kueue has not answered yet."
    message = f"The job waits in queue {queue.name} for {count(queue.nodes, 'node')}: {why}"
    return Problem(Reason.QUEUED, message, needs_a_person=False)
