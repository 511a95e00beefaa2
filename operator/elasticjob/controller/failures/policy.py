"""Applies the user's exit-code rules to a failure, and moves the job off a machine that causes repeated failures."""

from collections.abc import Sequence

from elasticjob.api.spec import FailureRule
from elasticjob.api.status import Failure
from elasticjob.api.terms import ConditionType, Reason, Verdict
from elasticjob.controller import lifecycle
from elasticjob.controller.failures import budget, faulty_nodes
from elasticjob.controller.failures.causes import Cause, CauseKind
from elasticjob.controller.membership import rounds
from elasticjob.controller.planning import waits
from elasticjob.controller.planning.plan import Plan

_IGNORED_PAUSE = 1  # a script that always ends this way would otherwise spin
_SETTINGS_PAUSE = 60  # the edit may be in a file, which can be taken back without a word to the operator
_BEYOND_RETRY = {
    CauseKind.SETTINGS_CHANGED: Reason.SETTINGS_CHANGED,
    CauseKind.STATE_LOST: Reason.STATE_LOST,
    CauseKind.STATE_DIFFERS: Reason.STATE_DIFFERS,
    CauseKind.DID_NOT_RESUME: Reason.DID_NOT_RESUME,
    CauseKind.NO_PROCESS_GROUP: Reason.NO_PROCESS_GROUP,
    CauseKind.NOT_FINITE: Reason.NOT_FINITE,
    CauseKind.UNSUPPORTED: Reason.UNSUPPORTED_SCRIPT,
}


def action_for(rules: Sequence[FailureRule], exit_code: int | None) -> str:
    """Returns the action of the first rule that matches the exit code, or Count if none does."""
    for rule in rules if exit_code else ():
        if (exit_code in rule.on_exit_codes.values) == (rule.on_exit_codes.operator == "In"):
            return rule.action
    return "Count"


def judge(plan: Plan, cause: Cause, *, ends_round: bool = True, alone: bool = True, times: int = 1) -> None:
    """Fails the job, ignores the failure or counts it. Every failure of the job's own comes through here.

    `alone` is false if other nodes failed by themselves too. `times` is for rounds that failed unseen under Torchrun.
    """
    status, failure = plan.status, cause.failure
    budget.reset_when_healthy(plan)
    action = action_for(plan.spec.failure_policy.rules or (), failure.exit_code)
    if cause.kind is CauseKind.SETTINGS_CHANGED and status.progress and status.progress.step:
        status.last_failure = failure.model_copy(update={"time": plan.now})
        if ends_round:
            rounds.end_by_loss(plan, Verdict.FAILURE_IGNORED, budget.summary(failure))
        waits.back_off(plan, _SETTINGS_PAUSE, "the script's settings differed from its checkpoint's")
        message = failure.message.partition("\n")[0].rpartition("SettingsChanged: ")[2]
        plan.set_warning(ConditionType.SETTINGS_CHANGED, Reason.SETTINGS_CHANGED, message)
    elif reason := _BEYOND_RETRY.get(cause.kind):
        status.last_failure = failure.model_copy(update={"time": plan.now})
        lifecycle.fail(plan, reason, f"Retrying can't fix the failure in {budget.summary(failure)}")
    elif action == "Ignore":
        if ends_round:
            rounds.end_by_loss(plan, Verdict.FAILURE_IGNORED)
        waits.back_off(plan, _IGNORED_PAUSE, f"a failure that a rule ignores, in {budget.summary(failure)}")
        plan.warn(Reason.FAILURE_IGNORED, f"A rule ignores the failure in {budget.summary(failure)}")
    else:
        same_machine = _follows_one_on_its_machine(plan, failure)
        budget.charge(plan, failure, ends_round=ends_round, times=times, fatal=action == "FailJob")
        if not plan.finished and plan.launcher.takes_orders and cause.kind is CauseKind.OWN and alone and same_machine:
            faulty_nodes.leave_after_failures(plan, failure.node_name)


def _follows_one_on_its_machine(plan: Plan, failure: Failure) -> bool:
    """Whether the previous failure was on the same machine.

    It no longer matters after resetAfterSeconds of steps, even if those steps were repeated ones.
    """
    status, previous = plan.status, plan.status.last_failure
    if not (status.failures and previous and previous.node_name == failure.node_name):
        return False
    stepped_for = (status.progress.time - status.history[-1].start_time).total_seconds() if status.progress else 0
    return stepped_for < plan.spec.failure_policy.reset_after_seconds
