"""Finds out whether a step's NaN or infinite gradients come from a machine or from the batch.

The ranks have undone that step. It is repeated in a new round, in which each looks at its own gradients. If one machine
is the source, its node swaps ranks with another's, and the step is repeated once more.
"""

from elasticjob.api.status import Failure, NotFiniteStep, SkippedSteps, Worker
from elasticjob.api.terms import Reason, Verdict
from elasticjob.controller import lifecycle
from elasticjob.controller.failures import faulty_nodes
from elasticjob.controller.failures.causes import Cause
from elasticjob.controller.membership import holders, rounds
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.view import ManagedView

MOST_SKIPPED_IN_A_ROW = 10


def absorb(plan: Plan, cause: Cause) -> bool:
    """Takes the search one stage further if that is the cause, and returns whether it is. No failure is counted."""
    status, step, rank = plan.status, cause.step, cause.failure.rank
    if step is None:
        return False
    record, nodes = status.not_finite, status.history[-1].nodes
    if record is None or record.step != step:
        status.not_finite = NotFiniteStep(step=step)
        _repeat(plan, f"The gradients of step {step} are NaN or infinite, so it is repeated.")
        return True
    sources = [worker for worker in status.ranked_workers if worker.name in cause.sources]
    machines = {worker.node_name for worker in sources}
    others = [worker for worker in status.ranked_workers if worker.node_name not in machines]
    has_swapped = record.nodes == nodes
    if len(sources) < len(cause.sources) or not rounds.is_whole(plan):
        _repeat(plan, f"Step {step} is repeated, since the job's nodes have changed meanwhile.")
    elif len(machines) != 1 or not others or holders.state_differs(plan):
        _blame_the_batch(plan, record, sources, rank, is_proved=False)
    elif has_swapped and rank == record.rank and record.node_name not in machines:
        _blame_the_batch(plan, record, sources, rank, is_proved=True)
    elif has_swapped and rank != record.rank and record.node_name in machines:
        status.not_finite = NotFiniteStep(step=step)  # another machine may be faulty too
        message = f"{record.node_name} gave NaN or infinite gradients in step {step}, for two ranks' batches."
        rounds.end_by_loss(plan, Verdict.NODE_FAULTY, message)
        faulty_nodes.condemn(plan, str(record.node_name), message)
    elif has_swapped and record.node_name not in machines:
        _blame_the_batch(plan, record, sources, rank, is_proved=False)
    else:
        record.node_name, record.rank, record.nodes = sources[0].node_name, rank, nodes
        sources[0].rank, others[-1].rank = others[-1].rank, sources[0].rank
        _repeat(plan, f"Step {step} is not finite on {record.node_name}, so {others[-1].node_name} tries its batch.")
    return True


@with_view
def follow(plan: Plan, view: ManagedView) -> None:
    """Ends the search once the step has been taken. A machine that has failed twice where another has not is faulty."""
    status, record, progress = plan.status, plan.status.not_finite, view.progress
    if record and progress and progress.round == status.round and progress.steps >= record.step:
        status.not_finite = None
        if record.node_name and not record.is_skipped and record.nodes == status.history[-1].nodes:
            why = f"twice gave NaN or infinite gradients in step {record.step}, where another machine did not"
            faulty_nodes.condemn(plan, record.node_name, f"{record.node_name} {why}.")


def _repeat(plan: Plan, why: str) -> None:
    rounds.end_by_loss(plan, Verdict.STEP_REPEATED, why)
    plan.warn(Reason.STEP_REPEATED, why)


def _blame_the_batch(
    plan: Plan, record: NotFiniteStep, sources: list[Worker], rank: int | None, is_proved: bool
) -> None:
    """Skips the step or fails the job. `is_proved` says that two machines have failed on one batch."""
    status, step, skipped = plan.status, record.step, plan.status.skipped_steps
    where = "" if rank is None else f" on rank {rank}" + (" and others" if len(sources) > 1 else "")
    tried = "on two machines, so its batch is the cause" if is_proved else "each time, and no machine stands out"
    message = f"The gradients of step {step} are NaN or infinite{where}, {tried}."
    in_a_row = skipped.in_a_row + 1 if skipped and skipped.last_step == step - 1 else 1
    may_skip = plan.spec.failure_policy.on_not_finite == "SkipStep"
    if may_skip and in_a_row <= MOST_SKIPPED_IN_A_ROW and not record.is_skipped:
        record.is_skipped = True
        if skipped is None or step > skipped.last_step:  # a job that has gone back comes to the same step again
            count = skipped.count + 1 if skipped else 1
            status.skipped_steps = SkippedSteps(count=count, last_step=step, in_a_row=in_a_row)
        rounds.end_by_loss(plan, Verdict.STEP_SKIPPED, message)
        plan.warn(Reason.STEP_SKIPPED, message)
        return
    message += f" The {in_a_row - 1} steps before it were skipped." if may_skip else ""
    first = next(iter(sources), None)
    pod, node = (first.name, first.node_name) if first else (None, None)
    status.last_failure = Failure(message=message, pod_name=pod, node_name=node, rank=rank, time=plan.now)
    saved = f" Step {status.checkpoint.step} is saved in {status.checkpoint.path}." if status.checkpoint else ""
    lifecycle.fail(plan, Reason.NOT_FINITE, message + saved)
