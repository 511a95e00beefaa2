"""Handles a job whose agents speak another protocol version than this operator, as they do after some upgrades.

Only the orders to start and to stop a round are the same in every version. So such a job keeps training, and goes on
with its survivors after a loss. But it gets no new pod and no optional resize until it is suspended and resumed.
"""

from elasticjob.api.terms import ConditionType, Reason
from elasticjob.controller import lifecycle
from elasticjob.controller.membership import holders, witnesses
from elasticjob.controller.membership.roster import Why, retire_all
from elasticjob.controller.planning.plan import Plan
from elasticjob.protocol.records import PROTOCOL

_IF_UNSAVED = "It has too few nodes, and unsaved steps. Lower minNodes, since a suspension may lose them."
_IF_PINNED = "Set the chart's agent.image to the operator's own image, and then suspend the job and resume it."


def follow_agents(plan: Plan) -> None:
    """Reports outdated agents. It replaces them once too few are left to train, if that loses no step."""
    status, reports = plan.status, plan.registrations
    others = {reports[w.name].protocol for w in status.workers if w.name in reports} - {PROTOCOL}
    if not (others or plan.has_outdated_agents):
        return
    is_pinned = status.agent_image == plan.snapshot.agent_image
    can_train = status.open_round or plan.spec.size_with(sum(witnesses.may_join(plan, w) for w in status.workers))
    is_unsaved = not can_train and holders.holder_of_unsaved_state(plan)
    if others:
        fact = f"The job's agents speak protocol {min(others)}, and the operator {PROTOCOL}."
        advice = _IF_UNSAVED if is_unsaved else _IF_PINNED if is_pinned else "Suspend it and resume it."
        message = f"{fact} The job is not resized, and gets no new pods. {advice}"
        plan.set_warning(ConditionType.AGENT_OUTDATED, Reason.OTHER_PROTOCOL, message)
    if not (is_pinned or can_train or is_unsaved or holders.unheard(plan)):
        retire_all(plan, status.workers, Why.UNNEEDED)
        lifecycle.forget_agent(plan)


def choose_agent(plan: Plan) -> None:
    """Sets the job's agent image to the operator's, if unset. It stays until all pods go, as in a suspension."""
    plan.status.agent_image = plan.status.agent_image or plan.snapshot.agent_image
