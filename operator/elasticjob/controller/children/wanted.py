"""Works out which pods the job's status calls for, and which other children its etcd needs."""

from elasticjob.api.job import MARKER, RENDEZVOUS, WORKER
from elasticjob.api.status import Standing, WorkerState
from elasticjob.api.terms import ConditionType
from elasticjob.controller.failures import markers
from elasticjob.controller.gangs import gang
from elasticjob.controller.membership import holders
from elasticjob.controller.planning.children import HALTED, Child, Kind
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Phase, Pod
from elasticjob.controller.queueing import quota

_CREATE_BATCH = 32  # pods per pass, so that a large start never delays an eviction
_SIDECAR_TIMEOUT = 3  # a pod without sidecars reports its end a moment after its container does


def want_etcd(plan: Plan) -> None:
    """Asks for etcd's pod, and for the Secret, the NetworkPolicy, the Service and the EndpointSlice that go with it."""
    name, policy = plan.snapshot.job.child_name("etcd"), plan.snapshot.job.child_name("pods")
    plan.keep(Kind.NETWORK_POLICY, [policy])  # even at the end, since terminating pods still write checkpoints
    if plan.finished:
        return
    # A suspended job keeps these, so that no kubelet's cache can give a new pod old certificates.
    for kind in (Kind.SECRET, Kind.SERVICE, Kind.ENDPOINT_SLICE):
        plan.keep(kind, [name])
    if record := plan.status.rendezvous:
        plan.want(Child(Kind.SECRET, name))
        plan.want(Child(Kind.NETWORK_POLICY, policy))
        plan.want(Child(Kind.SERVICE, name))
        if (pod := plan.etcd_pod) is None:
            plan.want(Child(Kind.POD, record.pod_name, role=RENDEZVOUS))
        elif pod.address:
            plan.want(Child(Kind.ENDPOINT_SLICE, name, pod.address))


def want_pods(plan: Plan) -> None:
    """Keeps the pods that the status names, halts those that are kept only for their logs, and asks for new ones."""
    status = plan.status
    named = {worker.name for worker in status.workers} | ({status.rendezvous.pod_name} if status.rendezvous else set())
    running, kept_for_logs = (set(), named) if plan.finished else (named, set())
    running |= {*markers.wanted(plan), *_awaited_holders(plan)}
    if status.last_failure and status.last_failure.pod_name and (plan.finished or not plan.is_suspended):
        kept_for_logs.add(status.last_failure.pod_name)
    if status.failed_starts and status.failed_starts.last.pod_name:
        kept_for_logs.add(status.failed_starts.last.pod_name)
    plan.keep(Kind.POD, (running | kept_for_logs) - plan.drained)
    for name in sorted(kept_for_logs - running):
        if (pod := plan.snapshot.pods.get(name)) and _needs_halting(plan, pod):
            plan.want(Child(Kind.POD, name, HALTED))
    if plan.etcd_pod and not plan.finished:
        _want_new_pods(plan)


def _want_new_pods(plan: Plan) -> None:
    for name, node in markers.wanted(plan).items():
        plan.want(Child(Kind.POD, name, role=MARKER, node=node))
    # The minimum comes first, so that a surplus pod that is refused does not hold it up.
    in_order = sorted(plan.status.workers, key=lambda worker: bool(worker.surplus))
    requested = [worker for worker in in_order if worker.state is WorkerState.REQUESTED]
    if (address := plan.launcher.etcd_address(plan)) and gang.lets_pods_in(plan):
        for worker in requested[:_CREATE_BATCH]:
            plan.want(Child(Kind.POD, worker.name, role=WORKER, etcd_address=address))


def _awaited_holders(plan: Plan) -> list[str]:
    """Returns the holders whose pods stay until they pause, after all workers were dropped, as by a suspension.

    Their time to save starts only then. If a queue wants its quota back, they stay for at most the grace period.
    """
    busy, suspended = holders.busy_holders(plan), plan.status.condition(ConditionType.SUSPENDED)
    outage = plan.outage if holders.may_keep_state(plan) else None
    if outage and not plan.elapsed(outage.age, plan.launcher.etcd_outage_seconds):
        busy = [pod.name for pod in plan.running_workers()]  # a broken watch must not end the wait
    if not (busy and suspended) or plan.finished or holders.paused_holders(plan):
        return []
    # Being queued does not tell: a job that is resumed is queued while its old pods still have their quota.
    since = quota.wanted_back_since(plan, suspended.last_transition_time) if plan.is_suspended else None
    is_reclaimed = since is not None and plan.elapsed_since(since, plan.spec.grace_seconds)
    all_are_dropped = all(worker.standing is Standing.OUTSIDE for worker in plan.status.workers)
    return busy if all_are_dropped and not is_reclaimed else []


def _needs_halting(plan: Plan, pod: Pod) -> bool:
    if not pod.active or pod.deleting:
        return False
    return pod.phase is not Phase.ENDED or plan.elapsed(pod.phase_age, _SIDECAR_TIMEOUT)
