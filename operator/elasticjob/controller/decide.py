"""Runs the rules on a snapshot, in order. Each rule is a function that amends the `Plan`.

The order matters, because each rule sees what the earlier ones have done, and a round keeps its first verdict:

1. The facts come in first, so that every later rule works on current ones. The very first is whether a queue lets
   the job run.
2. Success comes before losses. A pod that vanishes after the work is done must not start the job again.
3. Losses come before failures. A lost node makes its peers crash, and those crashes must not be counted.
4. Failures come before planned changes, which would hide one behind a harmless verdict. The rules that want a member
   to leave only give it notice, so that one change serves them all. A slow node is judged by the recorded progress.
5. The next round counts on from the progress, which is recorded again if the round has just ended.
6. New workers are added last, to fill the places that all of the above have freed.

The closing rules then turn the finished status into orders, children and conditions. They change no verdict.
"""

from collections.abc import Iterator
from datetime import datetime

from elasticjob.api import spec
from elasticjob.controller import conditions, lifecycle
from elasticjob.controller.children import comparison, wanted
from elasticjob.controller.etcd import upkeep
from elasticjob.controller.failures import budget, exits, faulty_nodes, markers, node_checks, not_finite, starts
from elasticjob.controller.gangs import gang, timeout
from elasticjob.controller.launchers.managed import orders, outcomes, outdated, overdue
from elasticjob.controller.launchers.managed.launcher import Managed
from elasticjob.controller.launchers.torchrun import launcher as torchrun
from elasticjob.controller.launchers.torchrun.launcher import Torchrun
from elasticjob.controller.membership import changes, eviction, quorum, replacements, roster, sizing, witnesses
from elasticjob.controller.planning import trace, waits
from elasticjob.controller.planning.decision import Decision
from elasticjob.controller.planning.plan import Launcher, Plan, Rule
from elasticjob.controller.planning.snapshot import Snapshot
from elasticjob.controller.progress import hangs, slow_ranks, steps, timeline
from elasticjob.controller.queueing import admission, workloads
from elasticjob.controller.scripts import checkpoints, notices, own_loop, resizing

_LAUNCHERS: dict[spec.Launcher, Launcher] = {spec.Launcher.MANAGED: Managed(), spec.Launcher.TORCHRUN: Torchrun()}
_LOSSES = (
    lifecycle.enforce_deadline,
    upkeep.keep_etcd,
    eviction.drop_lost,
    eviction.evict_silent,
    exits.drop_exited,
    exits.drop_never_joined,
)
_NOTICES = (checkpoints.report_problems, notices.report_differing_parts, notices.report_short_grace)
_PROGRESS = (steps.record, timeline.begin_stall)
_WHILE_SUSPENDED: dict[spec.Launcher, tuple[Rule, ...]] = {
    spec.Launcher.MANAGED: (
        resizing.follow_agents,
        own_loop.record_saves,
        checkpoints.record,
        lifecycle.suspend,
        *_PROGRESS,
        *_NOTICES,
        checkpoints.report_unsaved_steps,
        upkeep.release_etcd,
    ),
    spec.Launcher.TORCHRUN: (lifecycle.suspend, upkeep.release_etcd),
}
_WHILE_ACTIVE: dict[spec.Launcher, tuple[Rule, ...]] = {
    spec.Launcher.MANAGED: (
        # 1. Facts
        resizing.choose,
        lifecycle.start,
        waits.end_when_over,
        lifecycle.refuse_command,
        roster.follow_pods,
        outdated.follow_agents,
        outcomes.follow_agents,
        resizing.follow_agents,
        own_loop.record_saves,
        checkpoints.record,
        own_loop.record_global_batch,
        # 2. Success
        outcomes.succeed_when_all_exit,
        # 3. Losses, then failures
        *_LOSSES,
        exits.drop_unreadable,
        witnesses.judge_suspicions,
        witnesses.readmit,
        not_finite.follow,
        outcomes.judge_round,
        node_checks.judge,
        markers.forget_lost,
        faulty_nodes.use_if_needed,
        budget.reset_when_healthy,
        starts.forget_when_complete,
        # 4. Planned changes
        admission.give_quota_back,
        sizing.shrink,
        replacements.leave_machines,
        sizing.protect_minimum,
        timeout.enforce_gang_timeout,
        steps.record,
        hangs.report,
        slow_ranks.report,
        replacements.replace_slow_node,
        changes.carry_out,
        # 5. The next round
        *_PROGRESS,
        changes.switch,
        quorum.form_round,
        notices.warn_of_resize_by_restart,
        resizing.name_sizes_that_pay,
        # 6. New workers
        outdated.choose_agent,
        sizing.grow,
        admission.add_surplus,
        *_NOTICES,
    ),
    # torchrun forms its own rounds, so they are read with the facts. Its state is edited last, to match the workers.
    spec.Launcher.TORCHRUN: (
        lifecycle.start,
        waits.end_when_over,
        lifecycle.refuse_command,
        torchrun.warn_of_skipped_entry_point,
        roster.follow_pods,
        torchrun.follow_rounds,
        torchrun.succeed_when_all_exit,
        *_LOSSES,
        torchrun.restart_when_stuck,
        budget.reset_when_healthy,
        starts.forget_when_complete,
        admission.give_quota_back,
        sizing.shrink,
        replacements.leave_machines,
        timeout.enforce_gang_timeout,
        sizing.grow,
        admission.add_surplus,
        torchrun.edit_rendezvous,
    ),
}


def decide(snapshot: Snapshot, now: datetime, traced: bool = False) -> Decision:
    """Returns the job's next status and the actions to take. Tracing is optional, as it copies the status per rule."""
    plan = Plan(snapshot, now, _LAUNCHERS[snapshot.job.spec.launcher])
    if plan.awaits_first_view:  # etcd may show that a pod which is gone had finished, or that one holds the only state
        return plan.decision()
    for rule in _rules(plan):
        before = trace.outline(plan) if traced else None
        rule(plan)
        if before and (changes := trace.changes(before, trace.outline(plan))):
            plan.trace.append(f"{rule.__module__.rpartition('.')[2]}.{rule.__name__}: {changes}")
    return plan.decision()


def _rules(plan: Plan) -> Iterator[Rule]:
    """Yields the rules that apply, one at a time, because any of them may end the job."""
    if not plan.finished:
        yield from (admission.follow, sizing.set_replicas)
    if plan.status.is_queued and not plan.finished:  # report a bad command without waiting for quota
        yield lifecycle.refuse_command
    launcher = plan.spec.launcher
    for rule in _WHILE_SUSPENDED[launcher] if plan.is_suspended else _WHILE_ACTIVE[launcher]:
        if not plan.finished:
            yield rule
    if plan.launcher.takes_orders:
        yield from (orders.give, overdue.give_up)
    yield lifecycle.expire
    yield from (workloads.want_workloads, gang.want_pod_group, wanted.want_etcd, wanted.want_pods, comparison.compare)
    yield conditions.report
