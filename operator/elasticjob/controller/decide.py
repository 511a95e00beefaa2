"""The order of the rules. Nothing here or under `rules` reads a clock, a cache or the network."""

from datetime import datetime

from elasticjob.controller.decision import Decision
from elasticjob.controller.rules import (
    budget,
    children,
    conditions,
    departures,
    lifecycle,
    roster,
    store,
    torchrun,
)
from elasticjob.controller.rules.plan import Plan
from elasticjob.controller.snapshot import Snapshot

_WHILE_ACTIVE = (
    lifecycle.start,
    torchrun.refuse_conflicting_flags,
    roster.follow_pods,
    torchrun.follow_rounds,
    roster.mark_finished,
    lifecycle.succeed_when_all_finished,
    lifecycle.enforce_deadline,
    store.keep,
    departures.drop_lost,
    departures.drop_exited,
    departures.drop_never_joined,
    torchrun.restart_when_stuck,
    budget.refill,
    roster.shrink,
    roster.grow,
    torchrun.steer,
)


def decide(snapshot: Snapshot, now: datetime) -> Decision:
    plan = Plan(snapshot, now)
    if plan.spec.suspend and not plan.finished:
        lifecycle.suspend(plan)
    else:
        for rule in _WHILE_ACTIVE:
            if plan.finished:
                break
            rule(plan)
    lifecycle.expire(plan)
    children.converge(plan)
    conditions.report(plan)
    return plan.decision()
