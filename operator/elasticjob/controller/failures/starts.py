"""Handles new pods that fail before they have trained.

If the job can train without such a pod, the failure does not count against backoffLimit. The job drops the pod, and
backs off exponentially before it creates another.
"""

from collections.abc import Sequence

from elasticjob.api.status import Standing, Worker
from elasticjob.api.terms import Reason, Verdict
from elasticjob.controller.failures import budget
from elasticjob.controller.failures.causes import Cause, CauseKind
from elasticjob.controller.membership import holders, rounds
from elasticjob.controller.membership.roster import Why, retire_all
from elasticjob.controller.planning import waits
from elasticjob.controller.planning.plan import Plan

_LONGEST_WAIT_AFTER_JOINING = 3600  # each try then costs the others two restarts
# The other kinds say that the training would be wrong, whichever pod finds that out.
_OF_ONE_POD = (CauseKind.OWN, CauseKind.EXITED_EARLY, CauseKind.HANG, CauseKind.NEVER_JOINED)


def absorb(plan: Plan, workers: Sequence[Worker], cause: Cause) -> bool:
    """Drops the failed workers if the job can train without them.

    Returns True if it did, and then nothing is counted.
    """
    if cause.kind not in _OF_ONE_POD or not _are_optional(plan, workers):
        return False
    summary = budget.summary(cause.failure)
    if any(worker.is_member for worker in workers):
        rounds.end_by_loss(plan, Verdict.FAILURE_IGNORED, summary)
    retire_all(plan, workers, Why.FAILED)
    for worker in workers:
        plan.avoid(worker.node_name)
    plan.warn(Reason.NODE_AVOIDED, f"Replacing, on another machine if possible, {summary}")
    has_timed_out = cause.kind is CauseKind.NEVER_JOINED and not any((pod := plan.pod(w)) and pod.exit for w in workers)
    if not has_timed_out:  # the join timeout was already a long enough wait
        longest = _LONGEST_WAIT_AFTER_JOINING if workers[0].joined else waits.LONGEST_START_WAIT
        waits.note_failed_start(plan, cause.failure, longest)
    return True


def forget_when_complete(plan: Plan) -> None:
    """Forgets the failed starts once all the pods that the job wants have joined, and its members have trained."""
    status, workers = plan.status, plan.status.staying_workers
    if status.failed_starts and len(workers) >= plan.spec.wanted_pods and all(worker.joined for worker in workers):
        is_steady = status.progress is None or (status.round_has_stepped and _has_its_size(plan))
        status.failed_starts = None if is_steady else status.failed_starts


def _has_its_size(plan: Plan) -> bool:
    current = plan.status.open_round
    return current is not None and current.nodes >= plan.spec.size_with(plan.spec.wanted_nodes)


def _are_optional(plan: Plan, workers: Sequence[Worker]) -> bool:
    """Whether none of these workers has trained yet, and enough others are known to work."""
    status, names = plan.status, {worker.name for worker in workers}
    others = [w for w in status.staying_workers if w.name not in names and (pod := plan.pod(w)) and not pod.exit]
    if all(worker.standing is Standing.OUTSIDE for worker in workers):
        return status.open_round is not None or plan.spec.size_with(sum(other.joined for other in others)) > 0
    if any(worker.has_trained for worker in workers) or not holders.can_do_without(plan, *workers):
        return False
    return plan.spec.size_with(sum(bool(other.has_trained) for other in others)) > 0
