"""Warns about a Managed job that trains, but could lose work or train wrongly."""

from elasticjob.api.terms import ConditionType, Reason
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.text import count, headline
from elasticjob.protocol.records import MAX_NAMES


def report_differing_parts(plan: Plan) -> None:
    """Sets StateDiffers, with the parts of the state that differ between ranks. It stays, as the harm may be done."""
    reports = plan.registrations.values()
    if parts := sorted({headline(part) for report in reports for part in report.differing_parts}):
        message = f"These parts of the state have differed between ranks: {', '.join(parts[:MAX_NAMES])}."
        message += " While they do, the job does not grow or scale down."
        plan.set_warning(ConditionType.STATE_DIFFERS, Reason.PARTS_DIFFER, message)


def warn_of_resize_by_restart(plan: Plan) -> None:
    """Warns when a Trainer or Lightning script restarts at another size, because the framework then changes the run."""
    framework, sizes = plan.status.framework, [entry.nodes for entry in plan.status.history[-2:]]
    has_begun = plan.status.round != plan.snapshot.job.status.round
    if has_begun and framework and plan.status.resize_mode is None and sizes[0] != sizes[-1]:
        plan.warn(
            Reason.RESIZED_BY_RESTART,
            f"The script restarts on {count(sizes[-1], 'node')} after {sizes[0]}. {framework} then has another global "
            "batch and total of steps, and may skip or repeat samples. `resizePolicy: Auto` keeps the run the same.",
        )


def report_short_grace(plan: Plan) -> None:
    """Warns if some pods' grace period is below checkpointGraceSeconds. It can't be changed on an existing pod."""
    wanted = plan.spec.grace_seconds
    pods = [pod for _, pod in plan.workers_with_pods()]
    short = [pod.grace_seconds for pod in pods if pod.grace_seconds is not None and pod.grace_seconds < wanted]
    if short and "terminationGracePeriodSeconds" not in plan.spec.template["spec"]:
        message = f"Only new pods get the grace period of {wanted} s. {count(len(short), 'pod')} kept {min(short)} s."
        plan.set_warning(ConditionType.PODS_OUTDATED, Reason.GRACE_PERIOD_RAISED, message)
    else:
        plan.clear_warning(ConditionType.PODS_OUTDATED)
