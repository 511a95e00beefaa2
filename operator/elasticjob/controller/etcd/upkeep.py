"""Keeps one etcd for the job, and replaces it when it is lost."""

from elasticjob.api import validation
from elasticjob.api.status import Rendezvous
from elasticjob.api.terms import ConditionType, Reason, Verdict
from elasticjob.controller.membership import rounds
from elasticjob.controller.membership.roster import Why, retire_all
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Phase


def keep_etcd(plan: Plan) -> None:
    """Requests a new etcd if the job has none, or if its etcd is lost."""
    record, pod = plan.status.rendezvous, plan.etcd_pod
    if record is None:
        start_afresh(plan)
    elif pod and pod.problem and pod.problem.reason == Reason.RUNS_AS_ROOT:
        _new_etcd(plan)  # the cluster assigns no user, so from now on the operator sets runAsUser
    elif loss := _loss(plan, record):
        replace(plan, loss)
    else:
        record.created |= pod is not None
        record.reached |= plan.view is not None


def release_etcd(plan: Plan) -> None:
    """Removes a suspended job's etcd. A Managed job keeps it until its agents have left, for their last reports."""
    if plan.managed_view:
        agents_may_remain = bool(plan.managed_view.registrations)
    else:
        agents_may_remain = bool(plan.outage and plan.running_workers())
    if not (plan.launcher.outlives_etcd and agents_may_remain):
        plan.status.rendezvous = None


def replace(plan: Plan, why: str) -> None:
    """Gives the job a new etcd. Under Torchrun that takes new workers too."""
    if plan.launcher.outlives_etcd:
        plan.warn(Reason.RENDEZVOUS_REPLACED, f"Starting a new etcd: {why}.")
        _new_etcd(plan)
    else:  # torchrun can't move to another
        rounds.end(plan, Verdict.RENDEZVOUS_LOST)
        plan.warn(Reason.RENDEZVOUS_REPLACED, f"Starting a new rendezvous with new pods: {why}.")
        start_afresh(plan)


def start_afresh(plan: Plan) -> None:
    """Drops every worker, and requests a new etcd."""
    retire_all(plan, plan.status.workers, Why.UNNEEDED)
    _new_etcd(plan)


def _new_etcd(plan: Plan) -> None:
    status = plan.status
    name = plan.snapshot.job.child_name(f"etcd-{status.rendezvous_count}")
    status.rendezvous = Rendezvous(pod_name=name, revision=validation.revision(plan.spec))
    status.rendezvous_count += 1
    plan.view = plan.outage = plan.interruption = None


def _loss(plan: Plan, record: Rendezvous) -> str | None:
    """Returns why the job's etcd counts as lost, or None if it does not."""
    pod = plan.etcd_pod
    if pod is None:
        return "etcd's pod was deleted" if record.created else None
    timeouts = plan.snapshot.timeouts
    if pod.disruption:
        if not (record.reached or pod.active or pod.deleting):  # a kubelet that rejects one pod will reject the next
            if pod.node in plan.status.avoided_nodes and not plan.elapsed(pod.phase_age, timeouts.etcd_restart):
                return None
            plan.avoid(pod.node)
        return f"etcd's pod was lost ({pod.disruption})"
    if pod.exit and (record.reached or plan.elapsed(pod.phase_age, timeouts.etcd_restart)):
        return f"etcd exited with code {pod.exit.code}"
    if pod.phase is Phase.BOUND and plan.elapsed(pod.phase_age, timeouts.kubelet):
        plan.avoid(pod.node)
        return f"{pod.node} did not start etcd"
    if plan.torchrun_view and record.round is not None and plan.torchrun_view.round < record.round:
        return "etcd lost its state"

    # The outage is timed from the condition. An operator that is itself cut off can't write it, so replaces nothing.
    ready = plan.status.condition(ConditionType.RENDEZVOUS_READY)
    if plan.outage and record.reached and ready and ready.status == "False":
        limit = max(plan.launcher.etcd_outage_seconds, 2 * plan.spec.heartbeat_timeout_seconds)
        if plan.elapsed_since(ready.last_transition_time, limit):
            if plan.outage.reason == Reason.UNREACHABLE:
                plan.avoid(pod.node)
            return f"etcd was unusable for {limit} s: {plan.outage.message}"
    return None
