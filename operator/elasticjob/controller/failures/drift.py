"""Judges a round that has ended because some ranks' weights had drifted from the others'.

Those ranks take the majority's state in the next round. One flipped bit may be chance, so only a second condemns.
"""

from elasticjob.api.status import Drift, Failure
from elasticjob.api.terms import Reason, Verdict
from elasticjob.controller import lifecycle
from elasticjob.controller.failures import faulty_nodes
from elasticjob.controller.failures.causes import Cause, CauseKind
from elasticjob.controller.membership import holders, rounds
from elasticjob.controller.planning.plan import MAX_AVOIDED_NODES, Plan

_MOST_RECENT = 4
_ADVICE = "Have the machines checked, unless the script changes weights on some ranks through .data."


def absorb(plan: Plan, cause: Cause) -> bool:
    """Deals with the ranks' machines if that is the cause, and returns whether it is. No failure is counted."""
    if cause.kind is not CauseKind.DRIFTED:
        return False
    status, step, rank, earlier = plan.status, cause.step or 0, cause.failure.rank, plan.status.drifts or []
    if rank is None:
        _fail(plan, f"The ranks' weights differ at step {step}, with no majority or no known cause. {_ADVICE}")
        return True
    machines = sorted({w.node_name for w in status.ranked_workers if w.name in cause.sources and w.node_name})
    message = f"At step {step}, the weights of rank {rank} on {', '.join(machines)} differed from the majority's."
    seconds = plan.spec.failure_policy.reset_after_seconds
    recent = [old for old in earlier if (plan.now - old.time).total_seconds() < seconds]
    if len(recent) >= _MOST_RECENT:
        _fail(plan, f"{message} That has happened {len(recent)} more times within resetAfterSeconds ({seconds}).")
        return True
    rounds.end_by_loss(plan, Verdict.RANKS_DRIFTED, message)
    plan.warn(Reason.RANKS_DRIFTED, f"{message} It takes their state.")
    for machine in machines:
        there = [worker for worker in status.workers if worker.node_name == machine]
        can_leave = any(w not in there for w in status.ranked_workers) and holders.can_do_without(plan, *there)
        is_the_only_one = all(old.node_name == machine for old in recent)  # or else the script is the likely cause
        if can_leave and is_the_only_one and any(old.node_name == machine for old in earlier):
            faulty_nodes.condemn(plan, machine, f"The weights on {machine} have drifted twice, last at step {step}.")
        else:
            plan.avoid(machine)
    new = [Drift(node_name=name, rank=rank, step=step, time=plan.now) for name in machines]
    status.drifts = [*earlier, *new][-MAX_AVOIDED_NODES:]
    return True


def _fail(plan: Plan, message: str) -> None:
    plan.status.last_failure = Failure(message=message, time=plan.now)
    lifecycle.fail(plan, Reason.RANKS_DRIFTED, message)
