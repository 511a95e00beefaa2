"""Evicts workers whose heartbeats have expired, and drops those that the cluster has taken away."""

from collections.abc import Mapping

from elasticjob.api.status import Worker, WorkerState
from elasticjob.api.terms import Reason
from elasticjob.controller.membership import holders
from elasticjob.controller.membership.roster import Why, give_notice, retire
from elasticjob.controller.planning import waits
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Phase

_LEAST_GRACE = 10
_SHARE_TO_STOP, _LEAST_TIME_TO_STOP = 0.25, 5  # kept for stopping: a share of the grace period, and seconds


def drop_lost(plan: Plan) -> None:
    """Drops workers that were deleted, disrupted or never started. That is never counted as a failure."""
    for worker in unfinished(plan):
        pod = plan.pod(worker)
        if pod is None:
            if worker.state is not WorkerState.REQUESTED:
                lose(plan, worker, "it was deleted")
        elif pod.disruption:
            dismiss(plan, worker, pod.disruption)
            if not worker.joined and not pod.deleting:
                waits.note_lost_start(plan, worker, pod.disruption)
                if not pod.active:  # a kubelet that rejects one pod will reject the next
                    plan.avoid(pod.node)
        elif pod.phase is Phase.BOUND and plan.elapsed(pod.phase_age, plan.snapshot.timeouts.kubelet):
            plan.avoid(pod.node)
            lose(plan, worker, f"{pod.node} did not start it")


def evict_silent(plan: Plan) -> None:
    """Evicts the workers whose heartbeats have expired. That is never counted as a failure."""
    by_pod, timeout = silences(plan), plan.spec.heartbeat_timeout_seconds
    for silence in by_pod.values():
        if silence >= timeout / 2:
            plan.elapsed(silence, timeout)  # sets a timer, because etcd may send no event at the expiry
    due = expired(by_pod, timeout)
    for worker in [worker for worker in unfinished(plan) if worker.name in due]:
        plan.status.evictions += 1
        plan.avoid(worker.node_name)
        why = f"no heartbeat for {by_pod[worker.name]:.0f} s"
        plan.warn(Reason.NODE_EVICTED, f"Evicted pod {worker.name} on {worker.node_name}: {why}.")
        retire(plan, worker, Why.EVICTED)


def expired(by_pod: Mapping[str, float], timeout: float) -> list[str]:
    """Returns the members to evict, given how long each has been silent.

    One silent member is to blame only if another was heard well after it. When all go silent together
    the likelier fault is etcd's, or the network's on the way there, and they get a grace period.
    """
    freshest = min(by_pod.values(), default=0.0)
    grace = max(timeout, _LEAST_GRACE)
    return [
        member
        for member, silence in by_pod.items()
        if silence >= timeout and (silence - freshest >= timeout / 2 or silence >= timeout + grace)
    ]


def unfinished(plan: Plan) -> list[Worker]:
    """Returns the workers that have not trained to the end."""
    return [worker for worker in plan.status.workers if worker.state is not WorkerState.FINISHED]


def silences(plan: Plan) -> dict[str, float]:
    """Returns how long each running member has been silent. Once the rendezvous is closed, silence is normal."""
    if plan.view is None or plan.is_closed:
        return {}
    return {
        worker.name: plan.view.silence(worker.name)
        for worker, pod in plan.workers_with_pods()
        if worker.state is WorkerState.JOINED and pod.exit is None
    }


def lose(plan: Plan, worker: Worker, why: str) -> None:
    """Drops a worker that was lost through no fault of the job's."""
    if not worker.leaving:
        plan.warn(Reason.POD_LOST, f"Replacing pod {worker.name}: {why}.")
    retire(plan, worker, Why.LOST)


def dismiss(plan: Plan, worker: Worker, why: str) -> None:
    """Handles a worker whose pod is being stopped. A member keeps training for now, if its grace period allows."""
    if not _may_train_on(plan, worker):
        lose(plan, worker, why)
    elif not worker.leaving:
        plan.warn(Reason.POD_LOST, f"Replacing pod {worker.name}: {why}.")
        give_notice(plan, [worker], Why.LOST)


def has_time(plan: Plan, worker: Worker, kept_share: float) -> bool:
    """Whether more than `kept_share` of the pod's grace period is left.

    A script that does not resize in place needs all of checkpointGraceSeconds to save.
    """
    pod = plan.pod(worker)
    if pod is None or pod.grace_left is None:
        return pod is not None
    kept = kept_share * pod.deletion_grace if holders.resizes_in_place(plan) else plan.spec.grace_seconds
    return not plan.elapsed(max(kept, _LEAST_TIME_TO_STOP), pod.grace_left)


def _may_train_on(plan: Plan, worker: Worker) -> bool:
    pod, report = plan.pod(worker), plan.registrations.get(worker.name)
    if not (pod and report and report.running and pod.phase is Phase.RUNNING) or plan.has_outdated_agents:
        return False
    # Only a deletion says how long the pod has. Without one, a signal may be followed by a kill at any moment.
    is_foreseen = pod.deleting or (holders.resizes_in_place(plan) and not report.leaving)
    is_member = plan.status.open_round is not None and worker.is_member
    return is_member and is_foreseen and has_time(plan, worker, _SHARE_TO_STOP)
