"""Chooses a job's resize mode, from what its script turns out to be.

Under `resizePolicy: Auto` a script first runs as under torchrun (Auto). If it calls Trainer's or Lightning's loop, it
gives the run of its full size on any number of nodes (SameRun). If the framework's adapter can't guarantee that, it
trains only at the full size (Held). A job never returns to an earlier mode.
"""

from elasticjob.api import efficiency
from elasticjob.api.spec import ResizePolicy
from elasticjob.api.status import Failure, ResizeMode, Status
from elasticjob.api.terms import ConditionType, Reason, Verdict
from elasticjob.controller.failures import policy
from elasticjob.controller.failures.causes import Cause, CauseKind
from elasticjob.controller.membership import rounds
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.text import count
from elasticjob.controller.planning.view import ManagedView

_ERRORS = (CauseKind.OWN, CauseKind.PEER)
_SIZES_NAMED = 4  # on each side


def choose(plan: Plan) -> None:
    """Gives a job that is about to start its mode and its full size. One that began without a mode never gets one."""
    spec, status = plan.snapshot.job.spec, plan.status
    if spec.in_place:
        status.resize_mode = ResizeMode.SAME_RUN
    elif status.start_time is None and spec.resize_policy is not ResizePolicy.RESTART:
        status.resize_mode = ResizeMode.AUTO
    if status.resize_mode and (status.full_nodes is None or (status.round == 0 and not spec.in_place)):
        status.full_nodes = spec.max_nodes if spec.in_place else max(spec.allowed_nodes or [spec.max_nodes])


@with_view
def follow_agents(plan: Plan, view: ManagedView) -> None:
    """Switches to SameRun once the script has begun a framework's training at the full size, which needs no restart."""
    status = plan.status
    reports = [*view.registrations.values(), *view.expired.values()]
    if status.resize_mode == ResizeMode.AUTO and any(report.same_run for report in reports):
        _make_same_run(plan)
    if status.waits_for_full_size and status.round_has_stepped and status.history[-1].verdict != Verdict.HELD:
        _make_same_run(plan)


def absorb(plan: Plan, cause: Cause) -> bool:
    """Handles a process's exit by changing the resize mode or restarting, if that is the cure.

    Returns True if it did, and then the exit does not count as a failure.
    """
    mode, why = plan.status.resize_mode, _message_of(cause.failure)
    may_hold = mode in (ResizeMode.AUTO, ResizeMode.SAME_RUN) and not plan.spec.in_place
    if cause.kind is CauseKind.FRAMEWORK_FOUND and _may_load_again(plan, Verdict.FRAMEWORK_FOUND):
        _make_same_run(plan)
        _end_round(plan, Verdict.FRAMEWORK_FOUND, why)
    elif cause.kind is CauseKind.NEEDS_FULL_SIZE and _may_load_again(plan, Verdict.HELD):
        plan.status.resize_mode = ResizeMode.SAME_RUN
        _keep_at_full_size(plan, Reason.LOADS_AT_FULL_SIZE, f"{why} The job takes its first step only on")
        _end_round(plan, Verdict.HELD, why)
    elif cause.kind is CauseKind.RANK_ZERO_MOVED and mode == ResizeMode.SAME_RUN:
        _end_round(plan, Verdict.RANK_ZERO_MOVED, why)
    elif may_hold and cause.kind is CauseKind.UNSUPPORTED:
        _hold(plan, why)
    elif may_hold and mode == ResizeMode.SAME_RUN and cause.kind is CauseKind.STATE_DIFFERS:
        _hold(plan, "The ranks' models, optimizers or schedulers differ. Keep them the same on every rank.")
    elif may_hold and mode == ResizeMode.SAME_RUN and _may_be_the_adapters(plan, cause):
        _hold(plan, f"The script failed while it could be resized, with {why.rstrip('.')}.")
    else:
        return False
    return True


def _may_load_again(plan: Plan, verdict: Verdict) -> bool:
    """Whether the script may restart without a counted failure. Twice in a row for one verdict would be a loop."""
    status = plan.status
    return status.resize_mode in (ResizeMode.AUTO, ResizeMode.SAME_RUN) and status.history[-1].cause != verdict


def _may_be_the_adapters(plan: Plan, cause: Cause) -> bool:
    """Whether an error repeats, or would fail the job. The framework's unmodified loop is then worth a try."""
    status, failure, limits = plan.status, cause.failure, plan.spec.failure_policy
    if cause.kind not in _ERRORS or policy.action_for(limits.rules or (), failure.exit_code) != "Count":
        return False
    previous = status.last_failure if status.failures else None
    has_come_before = previous is not None and _message_of(previous) == _message_of(failure)
    return status.failures >= limits.backoff_limit or (has_come_before and not status.round_has_stepped)


def _make_same_run(plan: Plan) -> None:
    plan.status.resize_mode = ResizeMode.SAME_RUN
    plan.set_condition(ConditionType.RESIZABLE, True, Reason.SAME_RUN, _of_the_same_run(plan.status))
    plan.spec = plan.status.narrow(plan.snapshot.job.spec)  # for the rest of this pass


def _of_the_same_run(status: Status) -> str:
    full, accumulation = status.full_nodes or 0, status.accumulation
    message = f"At any size, this is the run of {count(full, 'node')}."
    if not (accumulation and 0 < status.nodes < full):
        return message
    sizes = efficiency.sizes_that_pay(full, accumulation)
    if status.nodes in sizes:
        return message
    fewer, more = [size for size in sizes if size < status.nodes], [size for size in sizes if size > status.nodes]
    nearest = ", ".join(map(str, [*fewer[-_SIZES_NAMED:], *more[:_SIZES_NAMED]]))
    return (
        f"{message} With an accumulation of {accumulation}, {status.nodes} nodes are no faster than {fewer[-1]}. "
        f"The nearest sizes that pay are {nearest}."
    )


def name_sizes_that_pay(plan: Plan) -> None:
    """Says in the condition Resizable if some of the job's nodes add nothing to its pace."""
    status = plan.status
    if status.accumulation and status.resize_mode == ResizeMode.SAME_RUN and not status.waits_for_full_size:
        plan.set_condition(ConditionType.RESIZABLE, True, Reason.SAME_RUN, _of_the_same_run(status))


def _hold(plan: Plan, why: str) -> None:
    plan.status.resize_mode = ResizeMode.HELD
    _keep_at_full_size(plan, Reason.HELD, f"{why} The job trains only on")
    _end_round(plan, Verdict.HELD, why)


def _keep_at_full_size(plan: Plan, reason: Reason, words: str) -> None:
    message = f"{words} its full size of {count(plan.status.full_nodes or 0, 'node')}."
    plan.set_condition(ConditionType.RESIZABLE, False, reason, message)
    plan.warn(reason, message)


def _end_round(plan: Plan, verdict: Verdict, why: str) -> None:
    rounds.end_by_loss(plan, verdict, why)
    plan.spec = plan.status.narrow(plan.snapshot.job.spec)


def _message_of(failure: Failure) -> str:
    """Returns the exception in a failure's first line, without the class name if it is one of this project's."""
    exception = failure.message.partition("\n")[0].split(": ", 1)[-1]
    return exception.partition(": ")[2] if exception.startswith("elasticjob.") else exception
