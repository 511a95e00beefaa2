"""The ways in which a worker leaves the roster, and which of them are the job's own fault."""

from elasticjob.api.status import Worker, WorkerState
from elasticjob.api.terms import Reason
from elasticjob.controller.rendezvous.view import ManagedView, View
from elasticjob.controller.rules.failures import causes, policy, starts
from elasticjob.controller.rules.failures.causes import Cause, Kind
from elasticjob.controller.rules.job import holders, lifecycle, waits
from elasticjob.controller.rules.job.plan import Plan, with_view
from elasticjob.controller.rules.job.retirement import Why, give_notice, retire
from elasticjob.controller.rules.job.snapshot import Phase, Pod
from elasticjob.controller.rules.pods import eviction

# Kubernetes goes on binding pods to a dead node for nearly a minute, and leaves them there for five.
KUBELET_TIMEOUT = 30
_FAILED_START_PAUSE = 10  # before replacing a pod that ended unjoined through no fault of the job's
_SHARE_TO_STOP, _LEAST_TIME_TO_STOP = 0.25, 5  # of a grace period, and in seconds
_VIEW_LAG = 2  # a quick script can end before its joining has been read


def drop_lost(plan: Plan) -> None:
    """Drops workers that were deleted, disrupted or silent for too long. That is never counted as a failure."""
    for worker in _unfinished(plan):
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
        elif pod.phase is Phase.BOUND and plan.elapsed(pod.phase_age, KUBELET_TIMEOUT):
            plan.avoid(pod.node)
            lose(plan, worker, f"{pod.node} did not start it")

    silences = _silences(plan)
    timeout = plan.spec.heartbeat_timeout_seconds
    for silence in silences.values():
        if silence >= timeout / 2:
            plan.elapsed(silence, timeout)  # nothing in etcd need change as it expires
    expired = eviction.expired(silences, timeout)
    for worker in _unfinished(plan):
        if worker.name in expired:
            _evict(plan, worker, silences[worker.name])


def drop_exited(plan: Plan) -> None:
    """Drops workers whose containers ended without finishing a round, and counts it unless a loss excuses them."""
    exited = [(w, pod, pod.exit) for w in _unfinished(plan) if (pod := plan.pod(w)) and pod.exit]
    for worker, _, exit_ in exited:
        refusal = causes.refusal(exit_.message)
        if refusal and not starts.absorb(plan, [worker], causes.of_container(worker, exit_)):
            lifecycle.fail(plan, *refusal)
        if worker.is_member:
            plan.interruption = f"Pod {worker.name} exited with code {exit_.code}."
    if plan.view is None:
        return  # torchrun dies with its etcd, so nothing is judged until etcd answers or is replaced
    remaining = {worker.name for worker in plan.status.workers}
    for worker, pod, exit_ in sorted((e for e in exited if e[0].name in remaining), key=lambda e: -e[1].phase_age):
        if plan.finished:
            return
        if worker.excused or (not worker.is_member and plan.is_closed and worker.joined):
            retire(plan, worker, Why.LOST)
        elif plan.launcher.is_etcds_fault(exit_.message):
            waits.back_off(plan, _FAILED_START_PAUSE, f"pod {pod.name} could not use the rendezvous")
            lose(plan, worker, f"it could not use the rendezvous: {causes.headline(exit_.message)}")
        elif exit_.code == 0 and not worker.is_member:
            if plan.elapsed(min(pod.phase_age, plan.view.healthy_for), _VIEW_LAG):
                _never_joined(plan, worker, "exited with code 0 without joining the rendezvous")
        elif _peers_have_reported(plan, pod):
            _blame(plan, worker, causes.of_container(worker, exit_))


@with_view
def drop_unreadable(plan: Plan, view: ManagedView) -> None:
    """Drops workers whose records can't be read, and counts that. Their agents would write the same to a new etcd."""
    for worker in _unfinished(plan):
        if plan.finished or worker.name not in view.bad_records:
            continue
        why = f"Its agent's record {view.bad_records[worker.name]}. See the pod's log."
        if worker.excused:
            lose(plan, worker, why)
        else:
            _blame(plan, worker, causes.of_worker(worker, Kind.OWN, why))


@with_view
def drop_never_joined(plan: Plan, view: View) -> None:
    """Drops workers whose containers have run for joinTimeoutSeconds without joining."""
    limit = plan.spec.failure_policy.join_timeout_seconds
    for worker, pod in plan.workers_with_pods():
        started = not plan.finished and not worker.joined and pod.phase is Phase.RUNNING
        if started and plan.elapsed(min(pod.phase_age, view.healthy_for), limit):
            _never_joined(plan, worker, f"did not join the rendezvous within joinTimeoutSeconds ({limit})")


def _unfinished(plan: Plan) -> list[Worker]:
    return [worker for worker in plan.status.workers if worker.state is not WorkerState.FINISHED]


def _silences(plan: Plan) -> dict[str, float]:
    """How long each running member has been silent. Once the rendezvous is closed, silence is normal."""
    if plan.view is None or plan.is_closed:
        return {}
    return {
        worker.name: plan.view.silence(worker.name)
        for worker, pod in plan.workers_with_pods()
        if worker.state is WorkerState.JOINED and pod.exit is None
    }


def _peers_have_reported(plan: Plan, crashed: Pod) -> bool:
    """Whether all peers have been heard since the crash. A silent one may be its cause, which would excuse it."""
    return plan.elapsed(crashed.phase_age, max(_silences(plan).values(), default=0))


def _evict(plan: Plan, worker: Worker, silence: float) -> None:
    plan.status.evictions += 1
    plan.avoid(worker.node_name)
    plan.warn(
        Reason.NODE_EVICTED, f"Evicted pod {worker.name} on {worker.node_name}: no heartbeat for {silence:.0f} s."
    )
    retire(plan, worker, Why.EVICTED)


def lose(plan: Plan, worker: Worker, why: str) -> None:
    """Drops a worker that was lost through no fault of the job's."""
    if not worker.leaving:
        plan.warn(Reason.POD_LOST, f"Replacing pod {worker.name}: {why}.")
    retire(plan, worker, Why.LOST)


def dismiss(plan: Plan, worker: Worker, why: str) -> None:
    """Deals with a worker that has been told to stop. A member trains on for now, if its grace period allows."""
    if not _may_train_on(plan, worker):
        lose(plan, worker, why)
    elif not worker.leaving:
        plan.warn(Reason.POD_LOST, f"Replacing pod {worker.name}: {why}.")
        give_notice(plan, [worker], Why.LOST)


def has_time(plan: Plan, worker: Worker, kept_share: float) -> bool:
    """Whether more is left of its grace period than that share. A script that restarts needs all its time to save."""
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


def _blame(plan: Plan, worker: Worker, cause: Cause) -> None:
    if not starts.absorb(plan, [worker], cause):
        retire(plan, worker, Why.FAILED)
        policy.judge(plan, cause, ends_round=worker.is_member)


def _never_joined(plan: Plan, worker: Worker, what: str) -> None:
    if plan.status.round or any(other.joined for other in plan.status.workers):
        # The command works elsewhere, so another pod may do better.
        if worker.excused:
            retire(plan, worker, Why.FAILED)
        else:
            _blame(plan, worker, causes.of_worker(worker, Kind.NEVER_JOINED, f"It {what}."))
    else:
        lifecycle.fail(plan, Reason.NEVER_JOINED, f"Pod {worker.name} {what}. {plan.launcher.command_advice}")
