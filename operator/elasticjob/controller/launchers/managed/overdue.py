"""Decides how long a stopped round waits for a holder that is still in the script's own code.

Such a process can't be made to save: in the middle of an evaluation, its model may have other weights than those that
it trains. An agent can't know whether another node has the state either, so it waits until it is told to give up.
"""

from dataclasses import replace

from elasticjob.api.terms import Reason
from elasticjob.controller.membership import holders
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.view import ManagedView
from elasticjob.protocol.records import Round

_LEAST_GRACE = 5  # as in the agent
_STUCK_SECONDS = 600


@with_view
def give_up(plan: Plan, view: ManagedView) -> None:
    """Orders holders that have not paused to be killed.

    That happens once another pod has had the state for the grace period, or once they count as stuck.
    """
    order, busy = view.order, holders.busy_holders(plan)
    if not (busy and order and order.number == plan.status.round and order.stop in ("drain", "abort")):
        return
    grace = max(_LEAST_GRACE, plan.spec.grace_seconds)
    if any(isinstance(action, Round) for action in plan.actions) or not plan.elapsed(view.still_for, grace):
        return
    if paused := holders.paused_holders(plan):
        is_due, cost = plan.elapsed(max(view.unchanged_for[pod] for pod in paused), grace), "Another pod has the state."
    else:
        is_due, cost = _is_stuck(plan, view, busy), "The steps since the last checkpoint may be lost."
    if is_due:
        plan.actions.append(replace(order, stop="dump"))
        plan.warn(Reason.HUNG, f"Restarting the script in pod {busy[0]}, whose log says where it is stuck. {cost}")


def _is_stuck(plan: Plan, view: ManagedView, busy: list[str]) -> bool:
    """Whether progressTimeoutSeconds has passed or, if that is unset, `_STUCK_SECONDS` with no rank now at work."""
    if limit := plan.spec.failure_policy.progress_timeout_seconds:
        return plan.elapsed(view.still_for, limit)
    activities = (view.activities[pod] for pod in busy if pod in view.activities)
    places = (place for activity in activities if activity.round == plan.status.round for place in activity.places)
    return plan.elapsed(view.still_for, _STUCK_SECONDS) and all(place.doing != "working" for place in places)
