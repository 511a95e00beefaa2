"""Handles reports from a Managed job's agents that they can't reach their peers. The reporter is the witness.

Agents know within a second, long before a heartbeat expires, and they see what no heartbeat shows: a broken link
between two members. But they can be wrong. So in a job that resizes in place, where a new round loses no work, a member
is first only set aside: it is left out of rounds but keeps its pod, and rejoins if it answers again.
"""

import math
from collections import Counter, defaultdict

from elasticjob.api.status import Standing, Worker, WorkerState
from elasticjob.api.terms import Reason, Verdict
from elasticjob.controller.membership import holders, rounds
from elasticjob.controller.membership.roster import Why, retire
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.view import ManagedView, Suspicion

_ENOUGH_WITNESSES = 2
_MOST_BROKEN_LINKS = 3  # a link that is broken in one direction looks mended as soon as the pod is out of the round
_TIME_TO_BE_HEARD = 2.5  # a suspected member's heartbeat takes this long to show, or a quarter of its timeout


@with_view
def judge_suspicions(plan: Plan, view: ManagedView) -> None:
    """Sets aside or replaces the members that their peers can't reach.

    Broken links come first, because a member that is cut off from all its peers reports them all as silent.
    """
    if not view.suspicions or plan.is_ending:
        return
    in_place = holders.resizes_in_place(plan)
    while links := [link for link in _among_members(plan, view) if link.link_broken_for is not None]:
        stalled_for = min(view.still_for, max(link.link_broken_for or 0 for link in links))
        if not (in_place or plan.elapsed(stalled_for, _time_to_be_heard(plan))):
            break
        worker, why = _blame_one_end(plan, links)
        if in_place and (worker.broken_links or 0) < _MOST_BROKEN_LINKS:
            _set_aside(plan, worker, why, Verdict.LINK_BROKEN)
        else:
            _replace(plan, worker, why)
    silent = _silent(plan, view) if in_place else {}
    for worker in plan.status.ranked_workers:
        if worker.name in silent and len(plan.status.ranked_workers) > 1:
            why = f"Pod {_name(worker)} has stopped answering {', '.join(sorted(silent[worker.name])[:3])}."
            _set_aside(plan, worker, why, Verdict.NODE_SET_ASIDE)
    _replace_the_cut_off(plan, view)


@with_view
def readmit(plan: Plan, view: ManagedView) -> None:
    """Lets set-aside workers rejoin once they have answered the latest order, and no probe to or from them fails."""
    for worker in [worker for worker in plan.status.workers if worker.set_aside]:
        report = view.registrations.get(worker.name)
        # A new etcd has no order to answer, if all members had it already.
        is_idle = report is not None and not report.running and (report.round >= plan.status.round or not view.order)
        if is_idle and not any(worker.name in (found.witness, found.peer) for found in _current(plan, view, worker)):
            worker.set_aside = None
            plan.note(Reason.NODE_ANSWERS, f"Pod {_name(worker)} answers again, and will rejoin.")


def newcomers(plan: Plan, view: ManagedView) -> list[Worker]:
    """Returns the non-members that could join the next round. One that can't reach a member would stall it."""
    members = {worker.name for worker in plan.status.ranked_workers}
    cut_off = {found.witness for found in view.suspicions if found.peer in members}
    outside = (
        worker for worker in plan.status.workers if worker.standing is Standing.OUTSIDE and may_join(plan, worker)
    )
    return [worker for worker in outside if worker.name in view.joined and worker.name not in cut_off]


def may_join(plan: Plan, worker: Worker) -> bool:
    """Whether it may be in a round. An outdated agent that has never been in one may lack settings that it needs."""
    report = plan.registrations.get(worker.name)
    if report and report.check_problem and not worker.check_waived:
        return False
    has_state = report is not None and report.state_step is not None
    return not plan.has_outdated_agents or has_state or worker.has_trained or worker.standing is not Standing.OUTSIDE


def may_explain_errors(plan: Plan, view: ManagedView) -> bool:
    """Whether some members can't reach each other. A link that resets connections crashes them before it is blamed."""
    return bool(_among_members(plan, view)) and not plan.is_ending


def not_waited_for(plan: Plan, view: ManagedView) -> set[str]:
    """Returns the pods that are not expected to answer an order: set-aside workers, and silent dropped ones.

    If a pod has been deleted with no grace, one witness is enough in any job. No kubelet will report its end.
    """
    silent = set(_silent(plan, view) if view.suspicions and holders.resizes_in_place(plan) else ())
    silent |= {found.peer for found in view.suspicions if found.peer not in plan.snapshot.pods}
    on_roster = {worker.name for worker in plan.status.workers}
    return {worker.name for worker in plan.status.workers if worker.set_aside} | (silent - on_roster)


def _among_members(plan: Plan, view: ManagedView) -> list[Suspicion]:
    members = {worker.name for worker in plan.status.ranked_workers if worker.state is not WorkerState.FINISHED}
    return [found for found in view.suspicions if found.witness in members and found.peer in members]


def _current(plan: Plan, view: ManagedView, worker: Worker) -> list[Suspicion]:
    """Returns the reports of unreachable peers among the members and this worker, ignoring pods it won't train with."""
    pods = {worker.name, *(member.name for member in plan.status.ranked_workers)}
    return [found for found in view.suspicions if found.witness in pods and found.peer in pods]


def _silent(plan: Plan, view: ManagedView) -> dict[str, set[str]]:
    """Returns the pods that members can't reach and that have sent no heartbeat since, each with its witnesses."""
    members = {worker.name for worker in plan.status.ranked_workers}
    reports: dict[str, list[Suspicion]] = defaultdict(list)
    for found in view.suspicions:
        if found.witness in members and found.link_broken_for is None:
            reports[found.peer].append(found)
    return {
        pod: {found.witness for found in about_it}
        for pod, about_it in reports.items()
        if len(about_it) >= min(_ENOUGH_WITNESSES, len(members) - (pod in members))
        # Its other witnesses may have gone silent with it.
        or plan.elapsed(max(found.age for found in about_it), _time_to_be_heard(plan))
    }


def _blame_one_end(plan: Plan, links: list[Suspicion]) -> tuple[Worker, str]:
    """Chooses which end of a broken link has to go, and returns it with the reason.

    It prefers a worker that the job can do without, then the one with the most broken links now, then the most so far,
    and then the last to join. The link counts against both ends, so that the other goes next if the choice was wrong.
    """
    pairs = {frozenset((link.witness, link.peer)) for link in links}
    counts = Counter(pod for pair in pairs for pod in pair)
    ends = [worker for worker in plan.status.workers if worker.name in counts]

    def blame(worker: Worker) -> tuple[float, ...]:
        place = math.inf if worker.rank is None else worker.rank
        return holders.can_do_without(plan, worker), counts[worker.name], worker.broken_links or 0, place

    chosen = max(ends, key=blame)
    other = next(worker for worker in ends if frozenset((chosen.name, worker.name)) in pairs)
    for worker in (chosen, other):
        worker.broken_links = (worker.broken_links or 0) + 1
    return chosen, _link(chosen, other)


def _replace_the_cut_off(plan: Plan, view: ManagedView) -> None:
    """Replaces one end of a link between a member and another worker, once it is broken for a heartbeat timeout."""
    while links := _broken_to_outsiders(plan, view):
        oldest = max(links, key=lambda link: link.link_broken_for or 0)
        if not plan.elapsed(oldest.link_broken_for or 0, plan.spec.heartbeat_timeout_seconds):
            return
        related = [link for link in links if {link.witness, link.peer} & {oldest.witness, oldest.peer}]
        _replace(plan, *_blame_one_end(plan, related))


def _broken_to_outsiders(plan: Plan, view: ManagedView) -> list[Suspicion]:
    is_member = {worker.name: worker.is_member for worker in plan.status.workers}
    broken = (found for found in view.suspicions if found.link_broken_for is not None)
    return [link for link in broken if {is_member.get(link.witness), is_member.get(link.peer)} == {True, False}]


def _set_aside(plan: Plan, worker: Worker, why: str, verdict: Verdict) -> None:
    # Clear its rank first, so that it is not excused with the others: its container may turn out to have failed.
    worker.rank, worker.set_aside = None, why
    rounds.end_by_loss(plan, verdict, why)
    plan.warn(Reason(verdict), f"{why} Going on without {worker.name}.")


def _replace(plan: Plan, worker: Worker, why: str) -> None:
    plan.avoid(worker.node_name)
    plan.warn(Reason.LINK_BROKEN, f"{why} Replacing {worker.name}.")
    retire(plan, worker, Why.UNLINKED, why)


def _time_to_be_heard(plan: Plan) -> float:
    return max(_TIME_TO_BE_HEARD, plan.spec.heartbeat_timeout_seconds / 4)


def _link(one: Worker, other: Worker) -> str:
    return f"Pods {_name(one)} and {_name(other)} can't reach each other."


def _name(worker: Worker) -> str:
    return f"{worker.name} on {worker.node_name}"
