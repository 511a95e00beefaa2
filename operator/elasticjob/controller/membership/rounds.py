"""Records the start and end of rounds. Each round begins once and gets one verdict, so nothing is counted twice."""

from collections.abc import Sequence

from elasticjob.api.status import Round, WorkerState
from elasticjob.api.terms import Reason, Verdict
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.text import count
from elasticjob.controller.progress import timeline


def begin(plan: Plan, pods: Sequence[str], at_least: int = 0, preparation: int | None = None) -> None:
    """Records a new round of these pods, given in rank order."""
    status = plan.status
    cause = (status.history[-1].verdict if status.history else None) or "Started"
    ranks = {pod: rank for rank, pod in enumerate(pods)}
    for worker in status.workers:
        worker.rank, worker.excused = ranks.get(worker.name), None
        if worker.is_member:
            worker.state = WorkerState.JOINED
    status.round = max(status.round + 1, at_least)
    entry = Round(round=status.round, nodes=len(pods), cause=cause, start_time=plan.now, preparation=preparation)
    timeline.add_round(plan, entry)
    plan.note(Reason.ROUND_STARTED, f"Round {status.round} started with {count(len(pods), 'node')} ({cause}).")


def end(plan: Plan, verdict: Verdict, detail: str | None = None) -> None:
    """Ends the current round with this verdict, and cancels any change being prepared. An earlier verdict is kept."""
    plan.status.next_round = None
    if current := plan.status.open_round:
        current.verdict, current.detail, current.end_time = verdict.value, detail, plan.now


def reopen(plan: Plan) -> None:
    """Withdraws the latest round's verdict, so that a more serious one can be given at once."""
    latest = plan.status.history[-1]
    latest.verdict = latest.end_time = None


def end_by_loss(plan: Plan, verdict: Verdict, detail: str | None = None) -> None:
    """Ends the round because a member is gone. Its peers' crashes then don't count as failures."""
    end(plan, verdict, detail)
    for worker in plan.status.ranked_workers:
        worker.excused = True


def is_whole(plan: Plan) -> bool:
    """Whether every member of the latest round is still one of the job's workers."""
    history = plan.status.history
    return bool(history) and len(plan.status.ranked_workers) == history[-1].nodes


def all_finished(plan: Plan) -> bool:
    """Whether every member of the latest round has trained to the end."""
    return is_whole(plan) and all(worker.state is WorkerState.FINISHED for worker in plan.status.ranked_workers)
