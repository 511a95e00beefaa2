"""Keeps `status.suspects`, which the rules for hangs and for slow ranks share."""

from collections.abc import Sequence
from typing import NamedTuple

from elasticjob.api.status import Suspect
from elasticjob.api.terms import Reason
from elasticjob.controller.planning.plan import Plan

MOST_OF_A_REASON = 8


class Diagnosis(NamedTuple):
    """What a rule has found out about one rank."""

    pod: str
    rank: int
    message: str


def of_reason(plan: Plan, reason: Reason) -> dict[int, Suspect]:
    """Returns the suspects that have this reason, by rank."""
    return {suspect.rank: suspect for suspect in plan.status.suspects or () if suspect.reason == reason}


def replace(plan: Plan, reason: Reason, findings: Sequence[Diagnosis]) -> list[Suspect]:
    """Replaces the suspects that have this reason with the first few findings. Returns those that are new."""
    before, found = of_reason(plan, reason), []
    for pod, rank, message in findings[:MOST_OF_A_REASON]:
        node = next(worker.node_name for worker in plan.status.workers if worker.name == pod)
        since = before[rank].since if rank in before else plan.now
        found.append(Suspect(rank=rank, pod_name=pod, node_name=node, reason=reason, message=message, since=since))
    others = [suspect for suspect in plan.status.suspects or () if suspect.reason != reason]
    plan.status.suspects = sorted(others + found, key=lambda suspect: suspect.reason) or None
    return [suspect for suspect in found if suspect.rank not in before]
