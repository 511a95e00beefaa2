"""Compares the children that the rules want with those that exist, and turns each difference into an action."""

from collections.abc import Mapping

from elasticjob.api.job import WORKER
from elasticjob.controller.membership import holders
from elasticjob.controller.planning.children import HALTED, Child, Kind
from elasticjob.controller.planning.decision import Action, Create, Delete, Order, Update
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Snapshot


def compare(plan: Plan) -> None:
    """Adds the creations, updates and deletions, and puts all actions in a safe order."""
    existing = _states(plan.snapshot)
    deletions = [
        Delete(Child(kind, name), at_once=kind is Kind.POD and _can_go_at_once(plan, name))
        for kind, states in existing.items()
        for name in states
        if (kind, name) not in plan.children and not (kind is Kind.POD and plan.snapshot.pods[name].deleting)
    ]
    changes: list[Action] = []
    for child in plan.children.values():
        if child and (states := existing.get(child.kind)) is not None:
            if child.name not in states:
                changes.append(Create(child))
            elif states[child.name] != child.state:
                changes.append(Update(child))
    # An order comes before all else: a deleted pod's agent is waiting for it. Under Torchrun, a dropped member is
    # stopped before the rendezvous is edited, so that it can't rejoin. A new pod starts only after the edit, because it
    # may be given the old one's address.
    orders = [action for action in plan.actions if isinstance(action, Order)]
    others = [action for action in plan.actions if not isinstance(action, Order)]
    plan.actions[:] = [*orders, *deletions, *others, *changes]


def _states(snapshot: Snapshot) -> dict[Kind, Mapping[str, object]]:
    """Returns the state of each existing child by its name, for the kinds that have been listed."""
    pods = {name: HALTED if pod.halted else None for name, pod in snapshot.pods.items()}
    states: dict[Kind, Mapping[str, object]] = {Kind.POD: pods, **snapshot.children}
    if isinstance(snapshot.workloads, Mapping):
        states[Kind.WORKLOAD] = {name: workload.report for name, workload in snapshot.workloads.items()}
    if isinstance(snapshot.pod_groups, Mapping):
        states[Kind.POD_GROUP] = {name: group.size for name, group in snapshot.pod_groups.items()}
    return states


def _can_go_at_once(plan: Plan, name: str) -> bool:
    """Whether the pod has no use for its grace period. A silent or set-aside worker may still be the last holder."""
    if name in plan.drained:
        return False
    dropped = next((worker for worker in plan.snapshot.job.status.workers if worker.name == name), None)
    if dropped is None:
        return plan.snapshot.pods[name].role != WORKER
    return (not dropped.is_member or name in plan.unresponsive) and not holders.needs_time_to_save(plan, dropped)
