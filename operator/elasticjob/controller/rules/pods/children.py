"""Brings the job's pods and other children into line with its status."""

from elasticjob.api.job import WORKER
from elasticjob.api.status import WorkerState
from elasticjob.controller.rules.job.decision import (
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
from elasticjob.controller.rules.job.plan import Plan
from elasticjob.controller.rules.job.snapshot import Phase, Pod
from elasticjob.controller.rules.pods import gang, markers

_CREATE_BATCH = 32  # then the job is looked at again, so a large start never delays an eviction
_SIDECAR_TIMEOUT = 3  # a pod without sidecars reports its end a moment after its container does


def converge(plan: Plan) -> None:
    """Adds the creations and deletions that the status calls for, and puts all actions in a safe order."""
    # A dismissed member is stopped before the edit, so that it can't rejoin, and a new pod starts only after
    # the edit, because it may be given the old one's address.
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
    had_trained = {worker.name for worker in plan.snapshot.job.status.ranked_workers}
    if plan.is_suspended and plan.managed_view:  # one that was set aside has no rank, and may be the last holder
        had_trained |= {pod for pod, r in plan.managed_view.registrations.items() if r.state_step is not None}
    just_dropped = {worker.name for worker in plan.snapshot.job.status.workers}

    actions: list[Action] = []
    for pod in plan.snapshot.pods.values():
        if pod.name in wanted or pod.deleting:
            continue
        if pod.name not in kept_for_logs:
            idle = pod.role != WORKER or pod.name in just_dropped - had_trained
            actions.append(DeletePod(pod, at_once=idle or pod.name in plan.unresponsive))
        elif _needs_halting(plan, pod):
            actions.append(HaltPod(pod))
    # A suspended job keeps them, so that no kubelet's cache can give a new pod the certificates of an old one.
    if plan.finished and plan.snapshot.service_address:
        actions.append(RemoveRendezvous())
    return actions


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
    address = plan.snapshot.service_address if plan.spec.managed else etcd.address
    if requested and address and gang.lets_pods_in(plan):
        actions.append(CreateWorkers(tuple(worker.name for worker in requested[:_CREATE_BATCH]), address))
    return actions
