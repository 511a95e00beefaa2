"""Moves a job off a machine that is tainted for removal, without waiting for its pods to be evicted."""

from elasticjob.api.status import Worker
from elasticjob.controller.rules.job import holders
from elasticjob.controller.rules.job.decision import DeletePod
from elasticjob.controller.rules.job.plan import Plan, by_choice
from elasticjob.controller.rules.pods import roster


@by_choice
def leave_tainted_machines(plan: Plan) -> None:
    """Deletes the pods there, which other rules then treat as in a drain. A taint can be lifted, so a holder stays."""
    etcd = plan.etcd_pod
    if roster.is_ending(plan) or plan.spec.template["spec"].get("nodeName"):  # its pods could go nowhere else
        return
    if plan.launcher.outlives_etcd and etcd and etcd.removal_taint and not etcd.deleting:
        plan.actions.append(DeletePod(etcd))  # first, because the workers' planned change needs an etcd
        return
    tainted = [(w, pod) for w, pod in plan.workers_with_pods() if pod.removal_taint and pod.active and not pod.deleting]
    if not tainted or not _is_all_known(plan):
        return
    going: list[Worker] = []
    for worker, pod in tainted:
        if holders.can_do_without(plan, worker, *going):
            going.append(worker)
            plan.actions.append(DeletePod(pod))


def _is_all_known(plan: Plan) -> bool:
    """Until every member has reported, it can't be told which of them hold the state."""
    return not plan.launcher.takes_orders or all(w.name in plan.registrations for w in plan.status.ranked_workers)
