"""Manages a job's back-offs: the waits before it retries, or before it creates more pods."""

from elasticjob.api.status import FailedStarts, Failure, Wait, Worker
from elasticjob.api.terms import Reason
from elasticjob.controller.planning.plan import Plan

LONGEST_START_WAIT = 300


def end_when_over(plan: Plan) -> None:
    """Ends the job's wait once its time has come."""
    if (wait := plan.status.wait) and plan.elapsed_since(wait.until):
        plan.status.set_wait(None)


def end_all(plan: Plan) -> None:
    """Clears all of the job's waits, because it is suspended or has ended."""
    plan.status.set_wait(None)
    plan.status.short_since = plan.status.failed_starts = None


def back_off(plan: Plan, seconds: float, after: str) -> None:
    """Delays the retry and any new pod, unless they wait longer already. `after` completes "Retrying after"."""
    if (wait := plan.status.wait) is None or wait.until < plan.after(seconds):
        plan.status.set_wait(Wait(Reason.BACKING_OFF, plan.after(seconds), after))


def note_failed_start(plan: Plan, failure: Failure, longest: int) -> FailedStarts:
    """Records a failed start. Those that come during one wait count once, since they tend to have one cause."""
    status, earlier = plan.status, plan.status.failed_starts
    if earlier and plan.now < earlier.retry_time:
        count, retry_time = earlier.count, earlier.retry_time
    else:
        count = earlier.count + 1 if earlier else 1
        retry_time = plan.after(min(plan.snapshot.timeouts.first_pod_retry * 2 ** min(count - 1, 20), longest))
    last = failure.model_copy(update={"time": plan.now})
    status.failed_starts = FailedStarts(count=count, last=last, retry_time=retry_time, pods=len(status.staying_workers))
    return status.failed_starts


def note_lost_start(plan: Plan, worker: Worker, why: str) -> None:
    """Delays the replacement of a dropped worker whose pod the cluster ended before it joined."""
    failed = note_failed_start(
        plan, Failure(message=why, pod_name=worker.name, node_name=worker.node_name), LONGEST_START_WAIT
    )
    if len(plan.status.staying_workers) < plan.spec.fewest_nodes:
        back_off(plan, (failed.retry_time - plan.now).total_seconds(), describe(failed))


def pods_to_keep(plan: Plan, more: int = 0) -> int:
    """Returns how many pods the job asks for now, with `more` beyond its spec's.

    After a failed start, it only replaces those that it loses.
    """
    spec, failed = plan.spec, plan.status.failed_starts
    if failed is None or plan.elapsed_since(failed.retry_time):
        return spec.wanted_pods + more
    return min(spec.wanted_pods + more, max(failed.pods, spec.fewest_nodes))


def describe(failed: FailedStarts) -> str:
    """Describes the failed start in the words that follow "Retrying after" in a message."""
    failure = failed.last
    where = f" on {failure.node_name}" if failure.node_name else ""
    why = failure.message.partition("\n")[0]
    return f"pod {failure.pod_name} could not start{where}: {why}"
