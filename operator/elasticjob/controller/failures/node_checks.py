"""Replaces a new node whose machine has failed its check, or is much slower than its peers'. No failure is counted.

A check that fails everywhere says more about the check than about the machines, so its nodes are let in.
"""

from statistics import median_low

from elasticjob.api.status import Standing, Worker
from elasticjob.api.terms import Reason
from elasticjob.controller.failures import faulty_nodes
from elasticjob.controller.membership import roster, witnesses
from elasticjob.controller.planning.plan import MAX_AVOIDED_NODES, Plan
from elasticjob.protocol.records import Registration

_TIMES_SLOWER, _FEWEST_PEERS = 3, 2


def judge(plan: Plan) -> None:
    """Judges the nodes that have yet to train. Until then, `witnesses.may_join` keeps out those that have failed."""
    status, reports = plan.status, plan.registrations
    checked = [(w, reports[w.name]) for w in status.workers if w.name in reports and reports[w.name].device]
    for worker, report in checked:
        is_new = worker.standing is Standing.OUTSIDE and not (worker.has_trained or worker.check_waived)
        if is_new and report.state_step is None and worker.node_name:
            peers = [found for other, found in checked if other is not worker and found.device == report.device]
            _judge_one(plan, worker, report, peers)
    admitted = [w for w in status.staying_workers if w.name in reports and witnesses.may_join(plan, w)]
    if len(admitted) >= plan.spec.wanted_pods:
        status.failed_checks = None


def _judge_one(plan: Plan, worker: Worker, report: Registration, peers: list[Registration]) -> None:
    machine, failed_before = str(worker.node_name), plan.status.failed_checks or []
    healthy = [peer for peer in peers if not peer.check_problem]
    if not (problem := report.check_problem or _slowness(report, healthy)):
        return
    message = f"{machine} has failed its check: {problem}"
    if report.check_problem and healthy:
        faulty_nodes.condemn(plan, machine, message, only=worker)
    elif report.check_problem and roster.any_is_on_its_way(plan):
        return  # which may pass
    elif failed_before or (report.check_problem and peers):
        worker.check_waived = True
        plan.warn(Reason.NODE_CHECK_FAILED, f"{message} It is used, since the job has found no better machine.")
        return
    else:
        plan.avoid(machine)
        roster.retire(plan, worker, roster.Why.FAILED)
        plan.warn(Reason.NODE_CHECK_FAILED, f"{message} Pod {worker.name} is replaced, elsewhere if possible.")
    plan.status.failed_checks = [*(name for name in failed_before if name != machine), machine][-MAX_AVOIDED_NODES:]


def _slowness(report: Registration, peers: list[Registration]) -> str:
    speeds = [peer.speed for peer in peers if peer.speed]
    if len(speeds) < _FEWEST_PEERS or not 0 < report.speed * _TIMES_SLOWER < (usual := median_low(speeds)):
        return ""
    return f"{report.device} multiplies at {report.speed} MFLOP/s, and its peers' at {usual}."
