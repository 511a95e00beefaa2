"""Reads what the Managed launcher's agents report, and decides why a round has ended."""

from elasticjob.api import command
from elasticjob.api.status import Failure, Worker, WorkerState
from elasticjob.api.terms import Verdict
from elasticjob.controller import lifecycle
from elasticjob.controller.failures import causes, drift, not_finite, policy, starts
from elasticjob.controller.failures.causes import Cause, CauseKind
from elasticjob.controller.membership import eviction, holders, rounds, witnesses
from elasticjob.controller.membership.roster import Why, retire, retire_all
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.view import ManagedView
from elasticjob.controller.progress import hangs, steps
from elasticjob.controller.scripts import resizing
from elasticjob.protocol.records import Outcome

_CULPRIT_TIMEOUT = 5  # peers often die of a broken connection before the process that broke it has exited
_EXIT_TIMEOUT = 10
_RESIZES = (Verdict.NODE_JOINED, Verdict.SCALED_DOWN, Verdict.RESIZED, Verdict.QUOTA_RECLAIMED, Verdict.NODE_SLOW)


@with_view
def follow_agents(plan: Plan, view: ManagedView) -> None:
    """Marks the workers that have trained or finished, and drops those whose agents say that they are leaving."""
    status = plan.status
    outcomes = _of_latest_round(plan, view)
    for worker in status.ranked_workers if status.round_has_stepped else ():
        worker.has_trained = True
    for worker in status.workers:
        registration = view.registrations.get(worker.name) or view.expired.get(worker.name)
        outcome, pod = view.outcomes.get(worker.name), plan.pod(worker)
        if worker.name in outcomes and outcomes[worker.name].result == "succeeded":
            worker.state = WorkerState.FINISHED
        elif (registration and registration.leaving) or (outcome and outcome.result == "left"):
            eviction.dismiss(plan, worker, (pod and pod.disruption) or "its container was told to stop")
    if not status.open_round and not rounds.all_finished(plan):
        for worker in status.workers:
            if worker.state is WorkerState.FINISHED:
                worker.state = WorkerState.JOINED  # the round ended unfinished, so the worker is needed again


def succeed_when_all_exit(plan: Plan) -> None:
    """Ends the job once all members have finished training and exited. A shell around an agent may have more to run."""
    if not rounds.all_finished(plan):
        return
    nothing_follows = command.ends_with_torchrun(plan.spec)
    view = plan.managed_view
    told_for = view.still_for if view and view.order and view.order.stop == "exit" else 0
    waiting = False
    for worker in plan.status.ranked_workers:
        pod = plan.pod(worker)
        if pod is None or pod.disruption:
            if worker.rank == 0 and not nothing_follows:
                eviction.lose(plan, worker, "it was lost before its command had ended")
                retire_all(plan, plan.status.workers, Why.UNNEEDED)
                return
        elif pod.exit is None:
            waiting |= not (nothing_follows and plan.elapsed(told_for, _EXIT_TIMEOUT))
        elif pod.exit.code and not nothing_follows:
            policy.judge(plan, causes.of_container(worker, pod.exit))
            if not plan.finished:
                retire_all(plan, plan.status.workers, Why.UNNEEDED)  # their agents have exited
            return
    if not waiting:
        steps.record_now(plan)
        lifecycle.succeed(plan)


@with_view
def judge_round(plan: Plan, view: ManagedView) -> None:
    """Stops a round once some member's processes have ended, and gives it a verdict when all members have reported.

    Lost nodes are handled before this rule. A lost member has already ended the round, and the others' crashes then
    don't count.
    """
    status = plan.status
    if rounds.all_finished(plan):
        return
    if status.open_round is None:
        _judge_failure_in_resize(plan, view)
        return
    at_work = {worker.name: worker for worker in status.ranked_workers if worker.state is not WorkerState.FINISHED}
    done = {name for name in at_work if _is_done(view, name, status.round)}
    told_to_stop = view.order and view.order.number == status.round and view.order.stop
    if not done and not told_to_stop:
        _look_for_hang(plan, view)
        return

    outcomes = _of_latest_round(plan, view)
    failed = [name for name, outcome in outcomes.items() if outcome.result == "failed"]
    culprits = [name for name in failed if causes.kind_of(outcomes[name]) is not CauseKind.PEER]
    if done != at_work.keys():
        plan.interruption = "The round is ending, and some nodes have yet to report."
        if culprits or not failed or plan.elapsed(view.reported_for, _CULPRIT_TIMEOUT):
            plan.stop = "abort"
    elif any(outcome.result == "hung" for outcome in outcomes.values()):
        _judge_hang(plan, view)
    elif failed and not culprits and witnesses.may_explain_errors(plan, view):
        plan.interruption = "The round is ending, and some nodes can't reach each other."
    elif culprits:
        found = [causes.of_outcome(at_work[name], outcomes[name]) for name in culprits]
        first = min(found, key=lambda cause: cause.kind is CauseKind.OWN)  # a specific cause may explain the others
        _judge(plan, [at_work[name] for name in culprits], first)
    elif failed:
        _judge_broken_connections(plan, outcomes, outcomes[failed[0]], at_work[failed[0]])
    else:
        rounds.end(plan, Verdict.POD_LOST)


def _judge_broken_connections(plan: Plan, outcomes: dict[str, Outcome], first: Outcome, reporter: Worker) -> None:
    """Handles a round in which only collectives failed. If a process exited with 0, it is taken as the cause."""
    members = {worker.name: worker for worker in plan.status.ranked_workers}
    for name, outcome in outcomes.items():
        if outcome.result == "succeeded" or outcome.exited_rank is not None:
            _judge(plan, [members[name]], causes.of_early_exit(members[name], outcome.exited_rank, first))
            return
    _judge(plan, [reporter], causes.of_outcome(reporter, first))


def _judge(plan: Plan, culprits: list[Worker], cause: Cause) -> None:
    is_of_a_machine = not_finite.absorb(plan, cause) or drift.absorb(plan, cause)
    if not (is_of_a_machine or starts.absorb(plan, culprits, cause) or resizing.absorb(plan, cause)):
        policy.judge(plan, cause, alone=len(culprits) == 1)


def _judge_failure_in_resize(plan: Plan, view: ManagedView) -> None:
    """Counts a failure in the step that a resize was waiting for. The failure replaces the resize as the verdict."""
    status = plan.status
    if not status.history or status.history[-1].verdict not in _RESIZES:
        return
    outcomes = _of_latest_round(plan, view)
    for worker in status.ranked_workers:
        outcome = outcomes.get(worker.name)
        # A death by signal says too little: NCCL aborts a process whose peer was stopped a moment before it.
        if outcome and 0 < (outcome.exit_code or 0) < 128 and causes.kind_of(outcome) is not CauseKind.PEER:
            rounds.reopen(plan)
            _judge(plan, [worker], causes.of_outcome(worker, outcome))
            return


def _of_latest_round(plan: Plan, view: ManagedView) -> dict[str, Outcome]:
    """Returns the outcomes of the latest round's members, in the order of their arrival."""
    ranked = {worker.name for worker in plan.status.ranked_workers}
    return {pod: o for pod, o in view.outcomes.items() if pod in ranked and o.round == plan.status.round}


def _is_done(view: ManagedView, pod: str, number: int) -> bool:
    report = view.registrations.get(pod)
    return report is not None and (report.round > number or (report.round == number and not report.running))


def _look_for_hang(plan: Plan, view: ManagedView) -> None:
    """Stops the round and has its stacks logged, if no step was taken for progressTimeoutSeconds."""
    limit = plan.spec.failure_policy.progress_timeout_seconds
    if limit and not plan.is_ending and plan.elapsed(view.still_for, limit):
        plan.stop = "dump"


def _judge_hang(plan: Plan, view: ManagedView) -> None:
    """Counts a progress timeout as a failure of the suspected pod, and replaces it unless it alone has the state."""
    limit = plan.spec.failure_policy.progress_timeout_seconds
    findings, summary = hangs.explain(hangs.places_of(plan, view))
    message = f"No optimizer step for progressTimeoutSeconds ({limit}). {summary}\nEach pod's log has its stacks."
    failure = Failure(message=message)
    culprit = next((w for w in plan.status.workers if findings and w.name == findings[0].pod), None)
    if culprit:
        failure.pod_name, failure.node_name, failure.rank = culprit.name, culprit.node_name, findings[0].rank
    cause = Cause(CauseKind.HANG, failure)
    if culprit and starts.absorb(plan, [culprit], cause):
        return
    policy.judge(plan, cause)
    if culprit and not plan.finished and holders.can_do_without(plan, culprit):
        plan.avoid(culprit.node_name)
        retire(plan, culprit, Why.FAILED)
