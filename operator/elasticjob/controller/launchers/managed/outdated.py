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


def follow_agents(plan: Plan) -> None:
    """Reports outdated agents. It replaces them once too few are left to train, if that loses no step."""
    status, reports = plan.status, plan.registrations
    if others := {reports[w.name].protocol for w in status.workers if w.name in reports} - {PROTOCOL}:
        plan.set_warning(
            ConditionType.AGENT_OUTDATED,
            Reason.OTHER_PROTOCOL,
            f"The job's agents speak protocol {min(others)}, and the operator {PROTOCOL}. The job is not resized, "
            "and gets no new pods. Suspend it and resume it.",
        )
    if not plan.has_outdated_agents or status.open_round or status.agent_image == plan.snapshot.agent_image:
        return
    can_train = plan.spec.size_with(sum(witnesses.may_join(plan, worker) for worker in status.workers))
    if not (can_train or holders.unheard(plan) or holders.holder_of_unsaved_state(plan)):
        retire_all(plan, status.workers, Why.UNNEEDED)
        lifecycle.forget_agent(plan)


def choose_agent(plan: Plan) -> None:
    """Sets the job's agent image to the operator's, if unset. It stays until all pods go, as in a suspension."""
    plan.status.agent_image = plan.status.agent_image or plan.snapshot.agent_image
