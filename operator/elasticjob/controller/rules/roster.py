"""Keeps the roster in step with the pods, and at the wanted size."""

from elasticjob.api.job import WORKER
from elasticjob.api.status import Worker, WorkerState
from elasticjob.controller.rules import budget, rounds
from elasticjob.controller.rules.plan import Plan
from elasticjob.controller.rules.rounds import Verdict
from elasticjob.controller.snapshot import Phase

_PROGRESS = {state: order for order, state in enumerate(WorkerState)}


def follow_pods(plan: Plan) -> None:
    """Move each worker's state forward. It never moves back."""
    members = {member.pod for member in plan.view.members} if plan.view else set()
    for worker, pod in plan.workers_with_pods():
        worker.node_name = pod.node
        if worker.name in members:
            state = WorkerState.JOINED
        elif pod.phase in (Phase.RUNNING, Phase.ENDED):
            state = WorkerState.STARTING
        else:
            state = WorkerState.PENDING
        if _PROGRESS[state] > _PROGRESS[worker.state]:
            worker.state = state
            if worker.joined and pod.node in plan.status.avoided_nodes:
                plan.status.avoided_nodes.remove(pod.node)


def mark_finished(plan: Plan) -> None:
    for worker, pod in plan.workers_with_pods():
        # An exit that someone asked for is no success, whatever its code.
        if worker.rank is not None and pod.exit and pod.exit.code == 0 and not pod.disruption:
            worker.state = WorkerState.FINISHED


def shrink(plan: Plan) -> None:
    """Those who have come least far go first, and the highest ranks after them."""
    surplus = len(plan.status.workers) - plan.spec.wanted_nodes
    if surplus <= 0 or _is_ending(plan):
        return
    newest_first = plan.status.workers[::-1]
    leaving = sorted(newest_first, key=lambda w: (w.rank is not None, _PROGRESS[w.state], -(w.rank or 0)))
    for worker in leaving[:surplus]:
        if worker.rank is not None:
            rounds.end_by_loss(plan, Verdict.SCALED_DOWN)
        plan.drop(worker)
    plan.note("ScaledDown", f"Removing {rounds.count(surplus, 'worker')}, to leave {plan.spec.wanted_nodes}.")


def grow(plan: Plan) -> None:
    status = plan.status
    if budget.backing_off(plan) or plan.view is None or _is_ending(plan) or _old_group_lingers(plan):
        return
    for _ in range(plan.spec.wanted_nodes - len(status.workers)):
        status.workers.append(Worker(name=plan.snapshot.job.child_name(f"worker-{status.pods_named}")))
        status.pods_named += 1


def _is_ending(plan: Plan) -> bool:
    closed = plan.view is not None and plan.view.closed_for is not None
    return closed or any(worker.state is WorkerState.FINISHED for worker in plan.status.workers)


def _old_group_lingers(plan: Plan) -> bool:
    """Workers of an earlier rendezvous may still train or write a checkpoint, so a new group waits."""
    if plan.status.workers or (plan.status.rendezvous and plan.status.rendezvous.round is not None):
        return False
    return any(
        pod.role == WORKER and pod.phase is Phase.RUNNING and not pod.overdue
        for pod in plan.snapshot.pods.values()
        if pod.node not in plan.status.avoided_nodes
    )
