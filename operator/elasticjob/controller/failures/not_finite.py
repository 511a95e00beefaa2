"""Finds out whether a step's NaN or infinite gradients come from a machine or from the batch.

The ranks have undone that step. It is repeated in a new round, in which each looks at its own gradients. If one machine
is the source, its node swaps ranks with another's, and the step is repeated once more.
"""

from elasticjob.api.status import Failure, NotFiniteStep, SkippedSteps, Worker
from elasticjob.api.terms import Reason, Verdict
from elasticjob.controller import lifecycle
from elasticjob.controller.failures import faulty_nodes
from elasticjob.controller.failures.causes import Cause, CauseKind
from elasticjob.controller.membership import holders, rounds
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.view import ManagedView
from elasticjob.protocol.records import MAX_NAMES

MOST_SKIPPED_IN_A_ROW = 10


def absorb(plan: Plan, cause: Cause) -> bool:
    """Takes the search one stage further if that is the cause, and returns whether it is. No failure is counted."""
    status, step, rank = plan.status, cause.step, cause.failure.rank
    if step is None or cause.kind is not CauseKind.NOT_FINITE:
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
    elif has_swapped and record.node_name not in machines:
        _blame_the_batch(plan, record, sources, rank, is_proved=rank == record.rank)
    elif has_swapped and rank != record.rank:
        status.not_finite = NotFiniteStep(step=step)  # another machine may be faulty too
        message = f"{record.node_name} gave NaN or infinite gradients in step {step}, for two ranks' batches."
        rounds.end_by_loss(plan, Verdict.NODE_FAULTY, message)
        faulty_nodes.condemn(plan, str(record.node_name), message)
    else:
        record.node_name, record.rank, record.nodes = sources[0].node_name, rank, nodes
        sources[0].rank, others[-1].rank = others[-1].rank, sources[0].rank
        _repeat(plan, f"Step {step} is not finite on {record.node_name}, so {others[-1].node_name} tries its batch.")
    return True


@with_view
def follow(plan: Plan, view: ManagedView) -> None:
    """Ends the search once the step has been taken. One failure on a machine may be chance, so it is only avoided."""
    status, record, progress = plan.status, plan.status.not_finite, view.progress
    if record and progress and progress.round == status.round and progress.steps >= record.step:
        status.not_finite = None
        if record.node_name:
            plan.avoid(record.node_name)
            plan.warn(Reason.NODE_AVOIDED, f"Step {record.step} failed on {record.node_name}, and passed elsewhere.")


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
    latest = skipped.latest if skipped else []
    is_sharded = any(report.state_is_sharded for report in plan.registrations.values())
    if plan.spec.failure_policy.on_not_finite == "SkipStep":
        if latest[-MOST_SKIPPED_IN_A_ROW:] == list(range(step - MOST_SKIPPED_IN_A_ROW, step)):
            message += f" The {MOST_SKIPPED_IN_A_ROW} steps before it were skipped."
        elif latest and step <= latest[-1]:  # it would go round in a circle
            message += f" The job has gone back, since it skipped step {latest[-1]}."
        elif not (sources or is_sharded):
            message += " No rank's own gradients are, so it is not skipped."
        else:
            count = skipped.count + 1 if skipped else 1
            status.skipped_steps = SkippedSteps(count=count, latest=[*latest, step][-MAX_NAMES:])
            status.not_finite = None
            rounds.end_by_loss(plan, Verdict.STEP_SKIPPED, message)
            plan.warn(Reason.STEP_SKIPPED, message)
            return
    first = next(iter(sources), None)
    pod, node = (first.name, first.node_name) if first else (None, None)
    status.last_failure = Failure(message=message, pod_name=pod, node_name=node, rank=rank, time=plan.now)
    saved = f" Step {status.checkpoint.step} is saved in {status.checkpoint.path}." if status.checkpoint else ""
    lifecycle.fail(plan, Reason.NOT_FINITE, message + saved)
