"""Brings the job's pods and other children into line with its status."""

from elasticjob.api.job import WORKER
from elasticjob.api.status import Standing, Worker, WorkerState
from elasticjob.api.terms import ConditionType
from elasticjob.controller.failures import markers
from elasticjob.controller.gangs import gang
from elasticjob.controller.membership import holders
from elasticjob.controller.planning.decision import (
    Action,
    CreateMarker,
    CreateNetworkPolicy,
    CreateRendezvous,
    CreateSecret,
    CreateService,
    CreateWorkers,
    DeletePod,
    HaltPod,
    Order,
    RemoveRendezvous,
    RouteService,
)
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Phase, Pod

_CREATE_BATCH = 32  # pods per pass, so that a large start never delays an eviction
_SIDECAR_TIMEOUT = 3  # a pod without sidecars reports its end a moment after its container does


def converge(plan: Plan) -> None:
    """Adds the creations and deletions that the status calls for, and puts all actions in a safe order."""
    # Under Torchrun, a dropped member is stopped before the rendezvous is edited, so that it can't rejoin. A new pod
    # starts only after the edit, because it may be given the old one's address.
    # An order comes before all else: a deleted pod's agent is waiting for it.
    orders = [action for action in plan.actions if isinstance(action, Order)]
    others = [action for action in plan.actions if not isinstance(action, Order)]
    plan.actions[:] = [*orders, *_removals(plan), *others, *_creations(plan)]


def _removals(plan: Plan) -> list[Action]:
    status = plan.status
    wanted = {worker.name for worker in status.workers}
    if status.rendezvous:
        wanted.add(status.rendezvous.pod_name)
    kept_for_logs = set()
    if plan.finished:
        wanted, kept_for_logs = set(), wanted
    wanted |= markers.wanted(plan).keys()
    if status.last_failure and status.last_failure.pod_name and (plan.finished or not plan.is_suspended):
        kept_for_logs.add(status.last_failure.pod_name)
    if status.failed_starts and status.failed_starts.last.pod_name:
        kept_for_logs.add(status.failed_starts.last.pod_name)
    wanted.update(_awaited_holders(plan))
    earlier_roster = {worker.name: worker for worker in plan.snapshot.job.status.workers}

    actions: list[Action] = []
    for pod in plan.snapshot.pods.values():
        if pod.name in wanted or pod.deleting:
            continue
        if pod.name not in kept_for_logs:
            worker = earlier_roster.get(pod.name)
            actions.append(DeletePod(pod, at_once=_can_go_at_once(plan, worker) if worker else pod.role != WORKER))
        elif _needs_halting(plan, pod):
            actions.append(HaltPod(pod))
    # A suspended job keeps its Service and Secret, so that no kubelet's cache can give a new pod old certificates.
    if plan.finished and plan.snapshot.service_address:
        actions.append(RemoveRendezvous())
    return actions


def _can_go_at_once(plan: Plan, dropped: Worker) -> bool:
    """Whether the pod has no use for its grace period. A silent or set-aside worker may still be the last holder."""
    return (not dropped.is_member or dropped.name in plan.unresponsive) and not holders.needs_time_to_save(
        plan, dropped
    )


def _awaited_holders(plan: Plan) -> list[str]:
    """Returns the holders whose pods stay until they pause, after all workers were dropped, as by a suspension.

    Their time to save starts only then. If a queue wants its quota back, they stay for at most the grace period.
    """
    busy, suspended = holders.busy_holders(plan), plan.status.condition(ConditionType.SUSPENDED)
    if not (busy and suspended) or plan.finished or holders.paused_holders(plan):
        return []
    is_reclaimed = plan.status.is_queued and plan.elapsed_since(suspended.last_transition_time, plan.spec.grace_seconds)
    all_are_dropped = all(worker.standing is Standing.OUTSIDE for worker in plan.status.workers)
    return busy if all_are_dropped and not is_reclaimed else []


def _needs_halting(plan: Plan, pod: Pod) -> bool:
    if not pod.active or pod.halted:
        return False
    return pod.phase is not Phase.ENDED or plan.elapsed(pod.phase_age, _SIDECAR_TIMEOUT)


def _creations(plan: Plan) -> list[Action]:
    record, etcd = plan.status.rendezvous, plan.etcd_pod
    if record is None:
        return []
    if etcd is None:
        return [CreateRendezvous()]
    actions: list[Action] = [] if plan.snapshot.service_address else [CreateService()]
    if plan.snapshot.lacks_secret:
        actions.append(CreateSecret())
    if plan.snapshot.lacks_network_policy:
        actions.append(CreateNetworkPolicy())
    if etcd.address and etcd.address != plan.snapshot.routed_to:
        actions.append(RouteService(etcd.address))
    actions += [CreateMarker(*item) for item in markers.wanted(plan).items() if item[0] not in plan.snapshot.pods]
    # The minimum comes first, so that a surplus pod that is refused does not hold it up.
    in_order = sorted(plan.status.workers, key=lambda worker: bool(worker.surplus))
    requested = [worker for worker in in_order if worker.state is WorkerState.REQUESTED]
    address = plan.launcher.etcd_address(plan)
    if requested and address and gang.lets_pods_in(plan):
        actions.append(CreateWorkers(tuple(worker.name for worker in requested[:_CREATE_BATCH]), address))
    return actions
