"""Handles a job whose agents speak another protocol version than this operator, as they do after some upgrades.

Only the orders to start and to stop a round are the same in every version. So such a job keeps training, and goes on
with its survivors after a loss. But it gets no new pod and no optional resize until it is suspended and resumed.
"""

from elasticjob.api.status import Standing
from elasticjob.api.terms import ConditionType, Reason
from elasticjob.controller import lifecycle
from elasticjob.controller.membership.roster import Why, retire_all
from elasticjob.controller.planning.plan import Plan
from elasticjob.protocol.records import PROTOCOL


def follow_agents(plan: Plan) -> None:
    """Reports outdated agents. It replaces them if none is in a round, since that loses nothing."""
    status, reports = plan.status, plan.registrations
    if others := {reports[w.name].protocol for w in status.workers if w.name in reports} - {PROTOCOL}:
        plan.set_warning(
            ConditionType.AGENT_OUTDATED,
            Reason.OTHER_PROTOCOL,
            f"The job's agents speak protocol {min(others)}, and the operator {PROTOCOL}. The job trains on, but is "
            "not resized and gets no new pods. Suspend it and resume it.",
        )
    may_hold_state = any(worker.has_trained or worker.standing is not Standing.OUTSIDE for worker in status.workers)
    if plan.has_outdated_agents and not may_hold_state and status.agent_image != plan.snapshot.agent_image:
        retire_all(plan, status.workers, Why.UNNEEDED)
        lifecycle.forget_agent(plan)


def choose_agent(plan: Plan) -> None:
    """Sets the job's agent image to the operator's, if unset. It stays until all pods go, as in a suspension."""
    plan.status.agent_image = plan.status.agent_image or plan.snapshot.agent_image
