"""Sets the job's conditions. No message has a running count or timer, so an unchanged job causes no status write."""

from elasticjob.api.job import WORKER
from elasticjob.api.status import Queue, State
from elasticjob.api.terms import ConditionType, Reason
from elasticjob.controller.failures import budget
from elasticjob.controller.membership import holders
from elasticjob.controller.planning import waits
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Phase, Problem
from elasticjob.controller.planning.text import count
from elasticjob.controller.queueing import admission, quota

_FALSE_WITHOUT_PODS = (
    ConditionType.RENDEZVOUS_READY,
    ConditionType.RUNNING,
    ConditionType.DEGRADED,
    ConditionType.RECONCILING,
)


def report(plan: Plan) -> None:
    """Sets the state, the counts of nodes and every condition that no other rule owns."""
    job, status = plan.snapshot.job, plan.status
    status.observed_generation = job.metadata.generation
    status.selector = ",".join(f"{key}={value}" for key, value in job.labels(WORKER).items())
    if status.open_round is None or not (status.round_has_stepped or status.open_round.hangs):
        status.suspects = None
        plan.clear_warning(ConditionType.PROGRESSING)
    if plan.finished or plan.spec.suspend:
        _report_inactive(plan)
    elif status.queue and status.is_queued:
        _report_queued(plan, status.queue)
    else:
        _report_active(plan)


def _report_inactive(plan: Plan) -> None:
    status = plan.status
    status.nodes = status.replicas = 0
    failed = status.condition(ConditionType.FAILED)
    status.state = State.FAILED if failed else State.SUCCEEDED if plan.finished else State.SUSPENDED
    reason = status.state.value
    message = "The job is suspended." if status.state is State.SUSPENDED else f"The job has {reason.lower()}."
    for kind in _FALSE_WITHOUT_PODS:
        plan.set_condition(kind, False, reason, message)
    if failed:
        plan.set_condition(ConditionType.STALLED, True, failed.reason, failed.message)
    else:
        plan.set_condition(ConditionType.STALLED, False, reason, message)


def _report_queued(plan: Plan, queue: Queue) -> None:
    why = admission.why_not_admitted(plan, queue)
    plan.status.state, plan.status.nodes, plan.status.replicas = State.QUEUED, 0, 0
    for kind in _FALSE_WITHOUT_PODS:
        plan.set_condition(kind, False, why.reason, why.message)
    plan.set_condition(ConditionType.STALLED, why.needs_a_person, why.reason, why.message)


def _report_active(plan: Plan) -> None:
    status, wanted = plan.status, plan.spec.size_with(plan.spec.wanted_nodes) or plan.spec.fewest_nodes
    current = status.open_round if plan.interruption is None else None
    status.nodes = current.nodes if current else 0
    status.replicas = min(len(status.staying_workers), plan.spec.wanted_nodes)
    status.state = State.RUNNING if current else State.RECOVERING if status.round else State.PENDING

    etcd_problem, worker_problem = _report_rendezvous(plan), _worker_problem(plan)
    problem = max(filter(None, (etcd_problem, worker_problem)), key=lambda found: found.needs_a_person, default=None)
    if current:
        summary = Problem(Reason.TRAINING, f"Round {current.round} is training on {count(current.nodes, 'node')}.")
    else:
        summary = _why_not_running(plan, problem)
    stalled = not current and problem is not None and problem.needs_a_person
    plan.set_condition(ConditionType.RUNNING, bool(current), summary.reason, summary.message)
    plan.set_condition(ConditionType.RECONCILING, not current and not stalled, summary.reason, summary.message)
    plan.set_condition(ConditionType.STALLED, stalled, summary.reason, summary.message)

    if status.nodes >= wanted:
        plan.set_condition(
            ConditionType.DEGRADED, False, Reason.AT_WANTED_SIZE, f"The job has the {count(wanted, 'node')} it wants."
        )
        return
    why = problem or Problem(Reason.NODES_JOINING, "Waiting for pods to start and join.")
    message = f"Training on {status.nodes} of {count(wanted, 'wanted node')}. {why.message}"
    if (
        plan.set_condition(ConditionType.DEGRADED, True, why.reason, message)
        and problem
        and problem is not etcd_problem
        and why.reason not in (Reason.GANG_TIMEOUT, Reason.NODE_SET_ASIDE)  # their rules post an Event
        and why.reason != Reason.WAITING_FOR_QUOTA  # normal in a queue, so no warning
    ):
        plan.warn(why.reason, why.message)


def _report_rendezvous(plan: Plan) -> Problem | None:
    """Sets RendezvousReady, and returns what is wrong with etcd, if anything."""
    if plan.view:
        if plan.set_condition(ConditionType.RENDEZVOUS_READY, True, Reason.READY, "etcd is answering."):
            plan.note(Reason.RENDEZVOUS_READY, "etcd is answering.")
        return None
    problem = _etcd_problem(plan)
    changed = plan.set_condition(ConditionType.RENDEZVOUS_READY, False, problem.reason, problem.message)
    if changed and problem.reason != Reason.PROVISIONING:
        plan.warn(problem.reason, problem.message)
    return problem


def _etcd_problem(plan: Plan) -> Problem:
    pod, record, outage = plan.etcd_pod, plan.status.rendezvous, plan.outage
    if pod is None:
        return plan.snapshot.refusal or Problem(Reason.PROVISIONING, "Starting etcd.", needs_a_person=False)
    if pod.problem:
        return Problem(pod.problem.reason, f"Pod {pod.name}: {pod.problem.message}", pod.problem.needs_a_person)
    if pod.disruption:
        return Problem(Reason.ETCD_FAILED, f"Pod {pod.name} could not start on {pod.node}: {pod.disruption}.", False)
    if pod.exit:
        return Problem(
            Reason.ETCD_FAILED, f"Pod {pod.name} exited with code {pod.exit.code}: {pod.exit.message[-500:]}"
        )
    if outage and outage.reason == Reason.STATE_UNREADABLE:
        return Problem(outage.reason, f"The rendezvous in {pod.name} can't be used: {outage.message}.", False)
    if outage and record and (record.reached or (pod.phase is Phase.RUNNING and plan.elapsed(pod.phase_age, 10))):
        return Problem(outage.reason, f"The operator can't reach {pod.name}: {outage.message}.", False)
    return Problem(Reason.PROVISIONING, "Starting etcd.", needs_a_person=False)


def _worker_problem(plan: Plan) -> Problem | None:
    """Returns the most serious reason why the job lacks some of its workers, or None."""
    status, wait = plan.status, plan.status.wait
    if wait and wait.reason is Reason.GANG_TIMEOUT:
        freed = "There was no room for the minimum, so the job freed its nodes."
        return Problem(wait.reason, f"{freed} Retrying at {wait.until:%H:%M:%S} UTC.", needs_a_person=False)
    if plan.spec.min_nodes > plan.spec.max_nodes:
        return Problem(Reason.HELD, f"The job is held at its full size. Raise maxNodes to {plan.spec.min_nodes} again.")
    if isinstance(plan.snapshot.pod_groups, Problem):
        return plan.snapshot.pod_groups
    if plan.snapshot.refusal:
        return plan.snapshot.refusal
    stuck = [(pod.name, pod.problem) for _, pod in plan.workers_with_pods() if pod.problem]
    if stuck:
        name, problem = max(stuck, key=lambda item: item[1].needs_a_person)
        return Problem(problem.reason, f"Pod {name}: {problem.message}", problem.needs_a_person)
    if why := next((worker.set_aside for worker in status.workers if worker.set_aside), None):
        return Problem(Reason.NODE_SET_ASIDE, why, needs_a_person=False)
    failure, reason = status.last_failure, wait.after if wait else None
    last_start = status.history[-1].start_time if status.history else None
    if reason is None and failure and failure.time and (last_start is None or failure.time > last_start):
        reason = budget.as_reason(failure)
    if reason or wait:
        when = f"at {wait.until:%H:%M:%S} UTC" if wait else "now"
        return Problem(Reason.BACKING_OFF, f"Retrying {when}" + (f" after {reason}" if reason else "."), False)
    if (failed := status.failed_starts) is None:
        return quota.problem(plan)
    when = "now" if plan.elapsed_since(failed.retry_time) else f"at {failed.retry_time:%H:%M:%S} UTC"
    return quota.problem(plan) or Problem(Reason.BACKING_OFF, f"Retrying {when} after {waits.describe(failed)}", False)


def _why_not_running(plan: Plan, problem: Problem | None) -> Problem:
    if plan.interruption and plan.status.open_round:
        return Problem(Reason.RESTARTING, plan.interruption)
    if problem and (problem.needs_a_person or problem.reason not in (Reason.UNSCHEDULABLE, Reason.WAITING_FOR_QUOTA)):
        return problem
    joined, needed = (
        sum(worker.joined and not worker.set_aside for worker in plan.status.workers),
        plan.spec.fewest_nodes,
    )
    if joined < needed:
        detail = f" {problem.message}" if problem else ""
        return Problem(Reason.BELOW_MIN_NODES, f"{joined} of the {count(needed, 'node')} needed have joined.{detail}")
    if (busy := holders.busy_holders(plan)) and not holders.paused_holders(plan):
        return Problem(Reason.FORMING_ROUND, f"Waiting for the script in pod {busy[0]} to pause, as it has the state.")
    return Problem(Reason.FORMING_ROUND, "The nodes are forming a round.")
