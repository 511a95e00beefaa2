"""Moves a job off a machine that causes repeated failures or wrong numbers, and lets it go back later."""

from elasticjob.api.status import NodeFault, Worker
from elasticjob.api.terms import Reason
from elasticjob.controller.membership import holders
from elasticjob.controller.membership.roster import Why, retire_all
from elasticjob.controller.planning.plan import MAX_AVOIDED_NODES, Plan
from elasticjob.controller.planning.snapshot import Phase


def leave_after_failures(plan: Plan, node: str | None) -> None:
    """Moves the job off that machine, unless it has no other to compare with, or the training state is only there."""
    status = plan.status
    others_were_fine = any(worker.node_name != node for worker in status.ranked_workers)
    there = [worker for worker in status.workers if worker.node_name == node]
    if node and others_were_fine and node not in status.faulty_nodes and holders.can_do_without(plan, *there):
        _add(plan, node)
        retire_all(plan, there, Why.FAILED)
        plan.warn(Reason.NODE_AVOIDED, f"{node} caused two failures in a row, so its workers are moved elsewhere.")


def condemn(plan: Plan, node: str, message: str, only: Worker | None = None) -> None:
    """Moves the job off a machine that is proved to give wrong numbers. The record warns the other jobs too.

    The caller has ended the round, unless it names the `only` worker to move, which is in none.
    """
    status = plan.status
    _add(plan, node)
    others = [fault for fault in status.node_faults or () if fault.node_name != node]
    status.node_faults = [*others, NodeFault(node_name=node, time=plan.now, message=message)][-MAX_AVOIDED_NODES:]
    retire_all(plan, [only] if only else [w for w in status.workers if w.node_name == node], Why.FAILED)
    plan.warn(Reason.NODE_FAULTY, f"{message} {f'Pod {only.name} is' if only else 'Its workers are'} moved elsewhere.")
    plan.warn(Reason.NODE_FAULTY, message, machine=node)


def use_if_needed(plan: Plan) -> None:
    """Lets the job use its faulty machines again when it can't train without them."""
    status = plan.status
    if status.open_round or not (forgiven := _forgivable(plan)):
        return
    patience = plan.snapshot.machine_start_seconds  # an autoscaler may be adding a machine
    waiting = ((w, pod) for w, pod in plan.workers_with_pods() if pod.phase is Phase.UNSCHEDULED and pod.problem)
    unschedulable = [worker for worker, pod in waiting if plan.elapsed(pod.age, patience)]
    if unschedulable and plan.spec.size_with(plan.spec.wanted_pods - len(unschedulable)) == 0:
        plan.warn(Reason.NODES_FORGIVEN, f"The job can't train without {', '.join(forgiven)}, so it may use them.")
        release(plan)
        retire_all(plan, unschedulable, Why.UNNEEDED)


def release(plan: Plan) -> None:
    """Lets new pods go to the faulty machines again, though only if there is no other room."""
    for node in _forgivable(plan):
        plan.avoid(node)
        plan.status.faulty_nodes.remove(node)


def _forgivable(plan: Plan) -> list[str]:
    """Returns the faulty machines, but for those that have given wrong numbers within resetAfterSeconds."""
    status, seconds = plan.status, plan.spec.failure_policy.reset_after_seconds
    recent = {fault.node_name for fault in status.node_faults or () if not plan.elapsed_since(fault.time, seconds)}
    return [node for node in status.faulty_nodes if node not in recent]


def _add(plan: Plan, node: str) -> None:
    others = [known for known in plan.status.faulty_nodes if known != node]
    plan.status.faulty_nodes = [*others, node][-MAX_AVOIDED_NODES:]
