"""Moves a job off a machine that is slow, tainted for removal or condemned by a health monitor, as a planned change."""

from elasticjob.api.status import SlowReplacement, Suspect, Worker
from elasticjob.api.terms import Reason
from elasticjob.controller.membership import holders, sizing
from elasticjob.controller.membership.roster import Why, give_notice
from elasticjob.controller.planning.plan import Plan, by_choice
from elasticjob.controller.progress import slow_ranks, suspects

_KEPT_REPLACEMENTS = 8


@by_choice
def leave_machines(plan: Plan) -> None:
    """Deletes the job's pods on machines that are tainted for removal, or are cordoned with a fault.

    Other rules then handle that like a drain. The last holder stays, because either can be lifted. A member that can
    wait for its replacement stays until a worker is ready to take its place.
    """
    etcd = plan.etcd_pod
    if plan.is_ending or plan.spec.template["spec"].get("nodeName"):  # its pods could go nowhere else
        return
    if plan.launcher.outlives_etcd and etcd and etcd.reason_to_leave and not etcd.deleting:
        plan.drained.add(etcd.name)  # first, because the workers' planned change needs an etcd
        return
    running = ((worker, pod) for worker, pod in plan.workers_with_pods() if pod.active and not pod.deleting)
    on_those = [(worker, pod) for worker, pod in running if pod.reason_to_leave]
    if not on_those or not _is_all_known(plan):
        return
    going: list[Worker] = []
    waiting = {worker.name for worker in sizing.awaiting_replacements(plan)[_ready_replacements(plan) :]}
    for worker, pod in on_those:
        if holders.can_do_without(plan, worker, *going) and worker.name not in waiting:
            going.append(worker)
            plan.drained.add(pod.name)


def _ready_replacements(plan: Plan) -> int:
    """Returns how many workers have joined on machines that stay, and are not needed for a leaving member's place."""
    idle = (pod for worker, pod in plan.workers_with_pods() if worker.joined and not worker.is_member)
    leaving = sum(bool(worker.leaving or pod.deleting) for worker, pod in plan.workers_with_pods() if worker.is_member)
    return max(0, sum(not (pod.reason_to_leave or pod.deleting) for pod in idle) - leaving)


def _is_all_known(plan: Plan) -> bool:
    """Whether every member has reported. Until then it is unknown which of them hold the state."""
    return not plan.launcher.takes_orders or all(w.name in plan.registrations for w in plan.status.ranked_workers)


@by_choice
def replace_slow_node(plan: Plan) -> None:
    """Moves one node that has stayed slow, as a planned change. It waits until the last replacement has joined."""
    status = plan.status
    if plan.spec.failure_policy.slow_nodes != "Replace" or status.open_round is None or status.stalled_since:
        return
    is_changing = status.next_round or sum(w.joined for w in status.staying_workers) < plan.spec.wanted_nodes
    if plan.interruption or plan.stop or plan.is_ending or is_changing:
        return
    for suspect in suspects.of_reason(plan, Reason.SLOW).values():
        worker = next(worker for worker in status.workers if worker.name == suspect.pod_name)
        if _may_replace(plan, suspect, worker) and plan.elapsed_since(suspect.since, plan.snapshot.timeouts.slow_node):
            replaced = SlowReplacement(rank=suspect.rank, time=plan.now)
            status.slow_replacements = [*(status.slow_replacements or ()), replaced][-_KEPT_REPLACEMENTS:]
            plan.avoid(worker.node_name)
            give_notice(plan, [worker], Why.SLOW, suspect.message)
            plan.warn(
                Reason.SLOW_NODE_REPLACED, f"Replacing pod {worker.name} on {worker.node_name}: {suspect.message}"
            )
            return


def _may_replace(plan: Plan, suspect: Suspect, worker: Worker) -> bool:
    others = sum(other is not worker and other.joined and not other.set_aside for other in plan.status.staying_workers)
    is_dispensable = plan.spec.size_with(others) > 0 and holders.can_do_without(plan, worker)
    return is_dispensable and not slow_ranks.follows_the_rank(plan, suspect.rank)
