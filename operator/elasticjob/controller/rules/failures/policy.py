"""What a failure leads to: the user's rules on exit codes, and keeping off a machine that causes one after another."""

from collections.abc import Sequence

from elasticjob.api.spec import FailureRule
from elasticjob.api.status import Failure
from elasticjob.api.terms import Reason, Verdict
from elasticjob.controller.rules.failures import budget, causes
from elasticjob.controller.rules.job import lifecycle, rounds
from elasticjob.controller.rules.job.plan import MAX_AVOIDED_NODES, Plan
from elasticjob.controller.rules.job.retirement import Why, retire_all
from elasticjob.controller.rules.job.snapshot import Phase

_IGNORED_PAUSE = 1  # a script that always ends this way would otherwise spin


def action_for(rules: Sequence[FailureRule], exit_code: int | None) -> str:
    """The action of the first rule that matches the exit code, or else Count."""
    for rule in rules if exit_code else ():
        if (exit_code in rule.on_exit_codes.values) == (rule.on_exit_codes.operator == "In"):
            return rule.action
    return "Count"


def judge(plan: Plan, failure: Failure, *, ends_round: bool = True, alone: bool = True) -> None:
    """Fails the job, ignores the failure or counts it. `alone` is false if other nodes failed by themselves too."""
    status, previous = plan.status, plan.status.last_failure
    if causes.is_state_lost(failure):
        status.last_failure = failure.model_copy(update={"time": plan.now})
        lifecycle.fail(plan, Reason.STATE_LOST, f"No retry can help {budget.summary(failure)}")
        return
    action = action_for(plan.spec.failure_policy.rules or (), failure.exit_code)
    if action == "Ignore":
        if ends_round:
            rounds.end_by_loss(plan, Verdict.FAILURE_IGNORED)
        status.retry_time = max(plan.after(_IGNORED_PAUSE), status.retry_time or plan.now)
        plan.warn(Reason.FAILURE_IGNORED, f"A rule ignores the failure in {budget.summary(failure)}")
        return
    budget.charge(plan, failure, ends_round=ends_round, fatal=action == "FailJob")
    if not plan.finished and plan.spec.managed and alone and previous and previous.node_name == failure.node_name:
        _mark_faulty(plan, failure.node_name)


def release_faulty_nodes(plan: Plan) -> None:
    """Lets the job use its faulty machines again when it can't train without them."""
    status = plan.status
    if not status.faulty_nodes or status.open_round:
        return
    unschedulable = [w for w, pod in plan.workers_with_pods() if pod.phase is Phase.UNSCHEDULED and pod.problem]
    if unschedulable and plan.spec.size_with(plan.spec.wanted_nodes - len(unschedulable)) == 0:
        plan.warn(
            Reason.NODES_FORGIVEN, f"The job can't train without {', '.join(status.faulty_nodes)}, so it may use them."
        )
        for node in status.faulty_nodes:
            plan.avoid(node)
        status.faulty_nodes = []
        retire_all(plan, unschedulable, Why.UNNEEDED)


def _mark_faulty(plan: Plan, node: str | None) -> None:
    """Moves the job off that machine, unless it has no other to compare it with."""
    status = plan.status
    others_were_fine = any(worker.node_name != node for worker in status.ranked_workers)
    if node and others_were_fine and node not in status.faulty_nodes:
        status.faulty_nodes = [*status.faulty_nodes, node][-MAX_AVOIDED_NODES:]
        retire_all(plan, [worker for worker in status.workers if worker.node_name == node], Why.FAILED)
        plan.warn(Reason.NODE_AVOIDED, f"{node} caused two failures in a row, so its workers are moved elsewhere.")
