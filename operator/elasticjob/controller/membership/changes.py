"""Carries out a Managed job's planned changes: growing, shrinking, and replacing a member that has to leave.

Training goes on for as long as it can. First the job waits for the leaving member's replacement. Then, if it resizes in
place, the next round's members prepare that round, and the operator switches to it when all are ready. If anything gets
in the way, the round is stopped instead, and `quorum` forms the next.

While the state differs between ranks, only forced changes are made.
"""

from elasticjob.api.status import NextRound, Worker
from elasticjob.api.terms import Verdict
from elasticjob.controller.membership import eviction, holders, quorum, roster, rounds, topology, witnesses
from elasticjob.controller.membership.roster import Why, retire_all
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.view import ManagedView

_SHARE_AFTER_WAITING = 0.5  # of a leaving pod's grace period, still left after waiting for its replacement
# Timeouts for preparing a round, in seconds. A newcomer may still be loading; a shrink only has to connect.
_TIME_WITH_NEWCOMERS, _TIME_WITHOUT = 300, 15


def carry_out(plan: Plan) -> None:
    """Advances the pending change by one stage. It is recomputed in each pass, so a later change supersedes it."""
    status, view = plan.status, plan.managed_view
    before, status.next_round = status.next_round, None
    if holders.state_differs(plan):
        _take_back_optional_notices(plan)
    leavers = [worker for worker in status.workers if worker.leaving]
    if view and _is_split(plan, view):
        rounds.end(plan, Verdict(status.history[-1].cause))
    if view is None or status.open_round is None:
        _let_go(plan, _unless_needed(plan, leavers))
        return
    if plan.interruption or plan.stop:  # the round is already ending, perhaps by a failure, which comes first
        return
    arrived = witnesses.newcomers(plan, view)
    candidates = [worker for worker in (*status.ranked_workers, *arrived) if not worker.leaving]
    chosen = {worker.name: worker for worker in candidates[: plan.spec.size_with(len(candidates))]}
    members = [chosen[name] for name in topology.in_order(plan, list(chosen))]
    if (cause := _cause(plan, view, leavers, arrived, len(members))) is None:
        return
    if status.open_round.is_hung or (plan.is_ending and _may_run_out_of_time(view, leavers)):
        _end_round(plan, cause, leavers)
    elif plan.is_ending or _awaits_replacement(plan, leavers, len(members)):
        _announce(plan, before, cause, None)
    elif not _can_prepare(plan, view, members) or _has_failed(plan, view, _announce(plan, before, cause, members)):
        _end_round(plan, cause, leavers)
    elif all(view.registrations[worker.name].prepared == status.preparations for worker in members):
        _end_round(plan, cause, leavers)
        plan.prepared_members = [worker.name for worker in members]


def switch(plan: Plan) -> None:
    """Begins the prepared round. It runs after the rules that record the end of the previous round."""
    if plan.prepared_members:
        rounds.begin(plan, plan.prepared_members, preparation=plan.status.preparations)


def _cause(plan: Plan, view: ManagedView, leavers: list[Worker], arrived: list[Worker], size: int) -> Verdict | None:
    """Returns why the current round must end in favour of one with `size` nodes, or None if it need not."""
    current = plan.status.history[-1]
    if notices := [worker.leaving for worker in leavers if worker.leaving]:
        return Verdict(notices[0].verdict)
    if plan.is_ending or holders.state_differs(plan) or plan.has_outdated_agents:
        return None
    if plan.spec.size_with(current.nodes) != current.nodes:
        return Verdict.RESIZED
    may_grow = size > current.nodes and plan.elapsed_since(current.start_time, plan.spec.scale_up_delay_seconds or 0)
    return Verdict.NODE_JOINED if may_grow and quorum.batch_is_complete(plan, view, arrived) else None


def _is_split(plan: Plan, view: ManagedView) -> bool:
    """Whether etcd lost the order to switch rounds after only some members obeyed, and others are not prepared."""
    status, current = plan.status, plan.status.open_round
    if not (current and current.preparation) or (view.order and view.order.number >= status.round):
        return False
    reports = [view.registrations[worker.name] for worker in status.ranked_workers if worker.name in view.joined]
    behind = [report for report in reports if report.round < status.round]
    return len(behind) < len(reports) and any(report.prepared != current.preparation for report in behind)


def _take_back_optional_notices(plan: Plan) -> None:
    """Cancels the departures for a scale-down or a slow node, unless the pod has been deleted since."""
    for worker, pod in plan.workers_with_pods():
        if worker.leaving and worker.leaving.verdict in (Verdict.SCALED_DOWN, Verdict.NODE_SLOW) and not pod.deleting:
            worker.leaving = None


def _is_deleted(worker: Worker) -> bool:
    return worker.leaving is not None and worker.leaving.verdict == Verdict.POD_LOST


def _unless_needed(plan: Plan, leavers: list[Worker]) -> list[Worker]:
    """Returns the workers that are still to leave. If only they have the state, all but deleted pods now stay."""
    if leavers and not holders.can_do_without(plan):
        for worker in leavers:
            worker.leaving = worker.leaving if _is_deleted(worker) else None
    return [worker for worker in leavers if worker.leaving]


def _may_run_out_of_time(view: ManagedView, leavers: list[Worker]) -> bool:
    """Whether a deleted pod has yet to begin the script's final part, which the others could not redo without it."""
    finishing = {name for name, report in view.registrations.items() if report.finishing}
    return any(_is_deleted(worker) and worker.name not in finishing for worker in leavers)


def _awaits_replacement(plan: Plan, leavers: list[Worker], size: int) -> bool:
    """Whether to wait for a replacement, to keep the job's size.

    The last holders don't wait: they need time to save.
    """
    spec, status = plan.spec, plan.status
    if not leavers or not all(map(_is_deleted, leavers)) or holders.state_differs(plan):
        return False
    is_yet_to_be_named = len(status.staying_workers) < spec.wanted_pods and not plan.status.wait
    return (
        size < spec.size_with(status.history[-1].nodes)
        and (is_yet_to_be_named or roster.any_is_on_its_way(plan))
        and holders.can_do_without(plan)
        and all(eviction.has_time(plan, worker, _SHARE_AFTER_WAITING) for worker in leavers)
    )


def _can_prepare(plan: Plan, view: ManagedView, members: list[Worker]) -> bool:
    is_training = view.progress is not None and view.progress.in_place and plan.status.round_has_stepped
    all_are_there = all(worker.name in view.joined for worker in (*plan.status.ranked_workers, *members))
    has_survivor = any(worker.is_member for worker in members)
    return is_training and all_are_there and has_survivor and not plan.has_outdated_agents


def _announce(plan: Plan, before: NextRound | None, cause: Verdict, members: list[Worker] | None) -> NextRound:
    """Records the next round in the status. If its members have changed, that starts a new attempt to prepare it."""
    status, names = plan.status, [worker.name for worker in members] if members else None
    if before is None or before.members != names:
        before = NextRound(round=status.round + 1, cause=cause.value, since=plan.now, members=names)
        if names:
            before.preparation = status.preparations = (status.preparations or 0) + 1
    before.cause, status.next_round = cause.value, before
    return before


def _has_failed(plan: Plan, view: ManagedView, coming: NextRound) -> bool:
    members, present = set(coming.members or ()), {worker.name for worker in plan.status.ranked_workers}
    is_declined = any(view.registrations[name].declined == coming.preparation for name in members)
    return is_declined or plan.elapsed_since(
        coming.since, _TIME_WITHOUT if members <= present else _TIME_WITH_NEWCOMERS
    )


def _end_round(plan: Plan, cause: Verdict, leavers: list[Worker]) -> None:
    _let_go(plan, leavers)
    rounds.end(plan, cause)


def _let_go(plan: Plan, leavers: list[Worker]) -> None:
    """Drops the leaving workers. The first one's reason becomes the round's verdict, unless it already has one."""
    if leavers and (notice := leavers[0].leaving):
        rounds.end_by_loss(plan, Verdict(notice.verdict), notice.detail)
        retire_all(plan, leavers, Why.UNNEEDED)
