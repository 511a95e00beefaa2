"""Deals with new pods that fail before they have trained.

A job that can train without such a pod is never charged for it. It drops the pod, and waits longer and longer before
it asks for another.
"""

from collections.abc import Sequence

from elasticjob.api.status import FailedStarts, Failure, Worker
from elasticjob.api.terms import Reason, Verdict
from elasticjob.controller.rules.failures import budget
from elasticjob.controller.rules.failures.causes import Cause, Kind
from elasticjob.controller.rules.job import holders, rounds
from elasticjob.controller.rules.job.plan import Plan
from elasticjob.controller.rules.job.retirement import Why, retire_all

_FIRST_WAIT, _LONGEST_WAIT = 10, 300
_LONGEST_WAIT_AFTER_JOINING = 3600  # each try then costs the others two restarts
# The other kinds say that the training would be wrong, whichever pod finds that out.
_OF_ONE_POD = (Kind.OWN, Kind.EXITED_EARLY, Kind.HANG, Kind.NEVER_JOINED)


def absorb(plan: Plan, workers: Sequence[Worker], cause: Cause) -> bool:
    """Drops the workers that have failed, if the job can train without them. If it returns true, nothing is counted."""
    if cause.kind not in _OF_ONE_POD or not _are_optional(plan, workers):
        return False
    summary = budget.summary(cause.failure)
    if any(worker.rank is not None for worker in workers):
        rounds.end_by_loss(plan, Verdict.FAILURE_IGNORED, summary)
    retire_all(plan, workers, Why.FAILED)
    for worker in workers:
        plan.avoid(worker.node_name)
    plan.warn(Reason.NODE_AVOIDED, f"Replacing, on another machine if possible, {summary}")
    has_timed_out = cause.kind is Kind.NEVER_JOINED and not any((pod := plan.pod(w)) and pod.exit for w in workers)
    if not has_timed_out:  # that was wait enough
        _back_off(plan, cause.failure, _LONGEST_WAIT_AFTER_JOINING if workers[0].joined else _LONGEST_WAIT)
    return True


def note_lost(plan: Plan, worker: Worker, why: str) -> None:
    """Delays the replacement of a worker that the cluster has ended before it joined, and that has been dropped."""
    failed = _back_off(plan, Failure(message=why, pod_name=worker.name, node_name=worker.node_name), _LONGEST_WAIT)
    if len(plan.status.staying_workers) < plan.spec.fewest_nodes:
        budget.back_off(plan, (failed.retry_time - plan.now).total_seconds(), as_reason(failed))


def pods_to_keep(plan: Plan) -> int:
    """How many pods the job asks for now. While it waits to try again, it only replaces those that it loses."""
    spec, failed = plan.spec, plan.status.failed_starts
    if failed is None or plan.elapsed_since(failed.retry_time):
        return spec.wanted_pods
    return min(spec.wanted_pods, max(failed.pods, spec.fewest_nodes))


def forget_when_complete(plan: Plan) -> None:
    """Forgets the failed starts once all the pods that the job wants have joined, and its members have trained."""
    status, workers = plan.status, plan.status.staying_workers
    if status.failed_starts and len(workers) >= plan.spec.wanted_pods and all(worker.joined for worker in workers):
        is_steady = status.progress is None or (status.round_has_stepped and _has_its_size(plan))
        status.failed_starts = None if is_steady else status.failed_starts


def as_reason(failed: FailedStarts) -> str:
    """The words that follow "Retrying after"."""
    failure = failed.last
    where = f" on {failure.node_name}" if failure.node_name else ""
    why = failure.message.partition("\n")[0]
    return f"pod {failure.pod_name} could not start{where}: {why}"


def _has_its_size(plan: Plan) -> bool:
    current = plan.status.open_round
    return current is not None and current.nodes >= plan.spec.size_with(plan.spec.wanted_nodes)


def _are_optional(plan: Plan, workers: Sequence[Worker]) -> bool:
    """Whether none of these has a part in the training so far, and enough others are known to work."""
    status, names = plan.status, {worker.name for worker in workers}
    others = [w for w in status.staying_workers if w.name not in names and (pod := plan.pod(w)) and not pod.exit]
    if all(worker.rank is None and not worker.set_aside for worker in workers):
        return status.open_round is not None or plan.spec.size_with(sum(other.joined for other in others)) > 0
    if any(worker.has_trained for worker in workers) or not holders.can_do_without(plan, *workers):
        return False
    return plan.spec.size_with(sum(bool(other.has_trained) for other in others)) > 0


def _back_off(plan: Plan, failure: Failure, longest: int) -> FailedStarts:
    """Records a failed start. Those that come during one wait count once, since they tend to have one cause."""
    status, earlier = plan.status, plan.status.failed_starts
    if earlier and plan.now < earlier.retry_time:
        count, retry_time = earlier.count, earlier.retry_time
    else:
        count = earlier.count + 1 if earlier else 1
        retry_time = plan.after(min(_FIRST_WAIT << (count - 1), longest))
    last = failure.model_copy(update={"time": plan.now})
    status.failed_starts = FailedStarts(count=count, last=last, retry_time=retry_time, pods=len(status.staying_workers))
    return status.failed_starts
