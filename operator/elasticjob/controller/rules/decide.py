"""The order of the rules. Nothing here or under `rules` reads a clock, a cache or the network."""

from datetime import datetime

from elasticjob.api.spec import Launcher
from elasticjob.controller.rules import conditions
from elasticjob.controller.rules.failures import budget, policy
from elasticjob.controller.rules.job import lifecycle
from elasticjob.controller.rules.job.decision import Decision
from elasticjob.controller.rules.job.plan import Plan
from elasticjob.controller.rules.job.snapshot import Snapshot
from elasticjob.controller.rules.launchers import orders, outcomes, quorum, torchrun
from elasticjob.controller.rules.pods import children, departures, roster, sharing, store

_DEPARTURES = (
    lifecycle.enforce_deadline,
    store.keep_etcd,
    departures.drop_lost,
    departures.drop_exited,
    departures.drop_never_joined,
)
_WHILE_ACTIVE = {
    Launcher.MANAGED: (
        lifecycle.start,
        lifecycle.refuse_other_launchers,
        roster.follow_pods,
        outcomes.follow_agents,
        outcomes.succeed_when_all_exit,
        *_DEPARTURES,
        outcomes.judge_round,
        policy.release_faulty_nodes,
        budget.reset_when_healthy,
        roster.shrink,
        sharing.protect_minimum,
        sharing.enforce_gang_timeout,
        quorum.end_round_to_resize,
        outcomes.record_progress,
        quorum.form_round,
        roster.grow,
    ),
    Launcher.TORCHRUN: (
        lifecycle.start,
        lifecycle.refuse_other_launchers,
        torchrun.refuse_conflicting_flags,
        roster.follow_pods,
        torchrun.follow_rounds,
        torchrun.succeed_when_all_exit,
        *_DEPARTURES,
        torchrun.restart_when_stuck,
        budget.reset_when_healthy,
        roster.shrink,
        sharing.enforce_gang_timeout,
        roster.grow,
        torchrun.edit_rendezvous,
    ),
}


def decide(snapshot: Snapshot, now: datetime) -> Decision:
    plan = Plan(snapshot, now)
    if plan.spec.suspend and not plan.finished:
        lifecycle.suspend(plan)
    else:
        for rule in _WHILE_ACTIVE[plan.spec.launcher]:
            if plan.finished:
                break
            rule(plan)
    if plan.spec.managed:
        orders.give(plan)
    lifecycle.expire(plan)
    children.converge(plan)
    conditions.report(plan)
    return plan.decision()
