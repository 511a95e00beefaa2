"""Counts the whole job's failures against backoffLimit, and backs off between retries."""

from elasticjob.api.status import Failure
from elasticjob.api.terms import Reason, Verdict
from elasticjob.controller import lifecycle
from elasticjob.controller.failures import faulty_nodes
from elasticjob.controller.membership import rounds
from elasticjob.controller.planning import waits
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.text import count
from elasticjob.controller.progress import timeline

_MAX_DETAIL = 500


def backoff_seconds(failures: int) -> int:
    """Returns the back-off after that many failures: 0 after the first, then 5, 10, 20 s and so on, up to 5 minutes."""
    return 0 if failures <= 1 else min(5 << (failures - 2), 300)


def charge(plan: Plan, failure: Failure, *, ends_round: bool = True, times: int = 1, fatal: bool = False) -> None:
    """Counts a failure against backoffLimit. The job then fails, or retries after a back-off."""
    status, limit = plan.status, plan.spec.failure_policy.backoff_limit
    if ends_round:
        rounds.end(plan, Verdict.WORKER_FAILED, summary(failure)[:_MAX_DETAIL])
    for worker in status.workers:
        if ends_round or not worker.is_member:
            worker.excused = True  # one cause tends to bring down several pods
    status.failures += max(1, min(times, limit + 1 - status.failures))
    timeline.fail(plan)
    status.last_failure = failure.model_copy(update={"time": plan.now})
    plan.warn(Reason.WORKER_FAILED, f"Failure {status.failures} (backoffLimit is {limit}): {summary(failure)}")
    if fatal:
        lifecycle.fail(plan, Reason.FAILURE_POLICY_RULE, f"A FailJob rule matches the failure in {summary(failure)}")
    elif status.failures > limit:
        spent = f"{count(status.failures, 'failure')} exceeded backoffLimit ({limit})"
        lifecycle.fail(plan, Reason.BACKOFF_LIMIT_EXCEEDED, f"{spent}. The last: {summary(failure)}")
    elif delay := backoff_seconds(status.failures):
        waits.back_off(plan, delay, as_reason(failure))


def reset_when_healthy(plan: Plan) -> None:
    """Forgets the failures, and the machines that they were blamed on, after resetAfterSeconds of training."""
    status, needed = plan.status, plan.spec.failure_policy.reset_after_seconds
    if not status.failures or status.open_round is None:
        return
    trained = timeline.healthy_seconds(plan)
    # Each recorded step triggers a pass, so only a job that reports no steps needs a timer.
    if trained >= needed if timeline.expects_steps(plan) else plan.elapsed(trained, needed):
        status.failures = 0
        faulty_nodes.release(plan)
        plan.note(Reason.FAILURES_RESET, f"The job trained for {needed} s without a failure.")


def as_reason(failure: Failure) -> str:
    """Describes the failure in the words that follow "Retrying after" in a message."""
    return f"a failure{' in' if failure.pod_name else ':'} {summary(failure)}"


def summary(failure: Failure) -> str:
    """Returns one line with the pod that failed and the first line of its error."""
    why = failure.message.partition("\n")[0]
    if not failure.pod_name:
        return why
    where = f" on {failure.node_name}" if failure.node_name else ""
    return f"pod {failure.pod_name}{where}: {why}"
