"""Starts, suspends, finishes and deletes a job."""

from elasticjob.api import command
from elasticjob.api.status import WorkerState
from elasticjob.api.terms import ConditionType, Reason, Verdict
from elasticjob.controller.membership import rounds
from elasticjob.controller.membership.roster import Why, retire_all
from elasticjob.controller.planning import waits
from elasticjob.controller.planning.decision import DeleteJob
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.progress import timeline


def start(plan: Plan) -> None:
    """Records the job's start, or that it has been resumed."""
    if plan.status.start_time is None:
        plan.status.start_time = plan.now.replace(microsecond=0)
    was_suspended = (suspended := plan.status.condition(ConditionType.SUSPENDED)) and suspended.status == "True"
    plan.set_condition(ConditionType.SUSPENDED, False, Reason.ACTIVE, "The job is not suspended.")
    if was_suspended:
        timeline.resume(plan)
    if was_suspended and not plan.status.queue:
        plan.note(Reason.RESUMED, "The job was resumed.")


def forget_agent(plan: Plan) -> None:
    """Clears the job's agent image, so that it gets the operator's current one.

    All pods must then be new, because a round's agents must be of one version.
    """
    plan.status.agent_image = None
    plan.clear_warning(ConditionType.AGENT_OUTDATED)


def suspend(plan: Plan) -> None:
    """Ends the round, and removes every worker from the status, so that their pods are deleted."""
    is_only_edited = not (plan.spec.suspend or plan.status.is_queued)
    rounds.end(plan, Verdict.SPEC_CHANGED if is_only_edited else Verdict.SUSPENDED)
    timeline.suspend(plan)
    retire_all(plan, plan.status.workers, Why.UNNEEDED)
    waits.end_all(plan)
    forget_agent(plan)
    if is_only_edited:
        plan.set_condition(ConditionType.SUSPENDED, True, Reason.SUSPENDED, "The job waits for its old pods to leave.")
    elif not plan.spec.suspend:
        plan.set_condition(ConditionType.SUSPENDED, True, Reason.QUEUED, "The job waits for its queue.")
    elif plan.set_condition(
        ConditionType.SUSPENDED, True, Reason.SUSPENDED, "The job is suspended; clear spec.suspend to resume."
    ):
        plan.note(Reason.SUSPENDED, "The job was suspended.")


def is_active(plan: Plan) -> bool:
    """Whether the job has been started, and not suspended since."""
    suspended = plan.status.condition(ConditionType.SUSPENDED)
    return suspended is not None and suspended.status == "False"


def succeed(plan: Plan) -> None:
    message = f"Every node of round {plan.status.round} finished."
    _finish(plan, Verdict.SUCCEEDED, Reason.COMPLETED, message)
    timeline.succeed(plan)
    plan.note(Reason.SUCCEEDED, message)


def refuse_command(plan: Plan) -> None:
    """Fails a job before it has any pod, if its command would not join the rendezvous or is too long to check."""
    if plan.status.workers:
        return
    if excess := command.exceeded_limit(plan.spec):
        fail(plan, Reason.COMMAND_TOO_LONG, excess)
    elif launcher := command.other_launcher(plan.spec):
        advice = "Use `torchrun train.py ARGS` as the command; the script needs no change."
        fail(plan, Reason.UNSUPPORTED_LAUNCHER, f"{launcher} would start a separate training in each pod. {advice}")
    elif conflict := plan.launcher.conflict(plan.spec):
        fail(plan, Reason.CONFLICTING_FLAGS, conflict)


def enforce_deadline(plan: Plan) -> None:
    """Fails the job after activeDeadlineSeconds, counted from its start or its last resumption."""
    limit = plan.spec.active_deadline_seconds
    active = plan.status.condition(ConditionType.SUSPENDED)
    if limit and active and plan.elapsed_since(active.last_transition_time, limit):
        fail(plan, Reason.DEADLINE_EXCEEDED, f"The job was active for longer than activeDeadlineSeconds ({limit}).")


def fail(plan: Plan, reason: str, message: str) -> None:
    if not plan.finished:
        _finish(plan, Verdict.FAILED, reason, message)
        plan.warn(reason, message)


def expire(plan: Plan) -> None:
    """Deletes a finished job after ttlSecondsAfterFinished."""
    ttl, ended = plan.spec.ttl_seconds_after_finished, plan.status.completion_time
    if ttl is not None and ended and plan.elapsed_since(ended, ttl):
        plan.actions.append(DeleteJob())


def _finish(plan: Plan, verdict: Verdict, reason: str, message: str) -> None:
    rounds.end(plan, verdict)
    plan.set_condition(ConditionType(verdict), True, reason, message)
    status = plan.status
    status.completion_time = plan.now.replace(microsecond=0)
    status.rendezvous = None
    waits.end_all(plan)
    # The pods that stay in `status.workers` are kept for their logs.
    if verdict is Verdict.SUCCEEDED:
        idle = [worker for worker in status.workers if not worker.is_member]
    else:
        idle = [worker for worker in status.workers if not worker.joined and worker.state is not WorkerState.STARTING]
    retire_all(plan, idle, Why.UNNEEDED)
