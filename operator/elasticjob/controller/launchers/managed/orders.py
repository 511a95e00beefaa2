"""Works out the orders to write to a Managed job's etcd: start or stop the round, and prepare the next.

They follow from the status alone, so etcd may lose them at any time.
"""

from dataclasses import replace
from typing import cast

from elasticjob.api.terms import Verdict
from elasticjob.controller.membership import rounds, witnesses
from elasticjob.controller.planning.decision import Announce
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.snapshot import Phase
from elasticjob.controller.planning.view import ManagedView
from elasticjob.protocol.records import Members, Mode, Registration, Round, Stop

# After these verdicts all members are still alive, so they can write a checkpoint together.
_PLANNED = {
    Verdict.NODE_JOINED,
    Verdict.SCALED_DOWN,
    Verdict.RESIZED,
    Verdict.QUOTA_RECLAIMED,
    Verdict.NODE_SLOW,
    Verdict.POD_LOST,
    Verdict.SPEC_CHANGED,
    Verdict.SUSPENDED,
    Verdict.FAILED,
}


@with_view
def give(plan: Plan, view: ManagedView) -> None:
    """Orders the agents to start or stop the latest round, unless etcd has that order already."""
    number = plan.status.round
    if number == 0:
        return
    written = view.order if view.order and view.order.number == number else None
    already = written.stop if written else None
    stop = _stop(plan, view)
    # A stop is never withdrawn. Only a drain can become a harder stop, though any stop can become an exit.
    if stop and stop != already and (already in (None, "drain") or stop == "exit"):
        plan.actions.append(_with_mode(plan, Round(number, stop, plan.spec.grace_seconds, suspended=plan.is_suspended)))
    elif stop is None and written is None and (start := _start(plan, view)):
        plan.actions.append(_with_mode(plan, _with_saves(plan, start)))
    _announce(plan, view)


def _with_mode(plan: Plan, order: Round) -> Round:
    """Adds the resize mode, the full size and the checkpoints' folder.

    Every order has them, as a new pod starts the script from whichever it finds.
    """
    status, mode = plan.status, cast(Mode, plan.status.resize_mode or "")
    folder = status.checkpoint and status.checkpoint.folder
    return replace(order, mode=mode, full_nodes=status.full_nodes or 0, checkpoint_folder=folder or "")


def _with_saves(plan: Plan, order: Round) -> Round:
    """Adds resumeArgs once the job has saved, and the paths and digests that show whether the script then resumes."""
    if (saved := plan.status.saved) is None:
        return order
    paths, first_weights = tuple(saved.paths or ()), tuple(saved.first_weights or ())
    return replace(
        order, resume_args=tuple(plan.spec.resume_args or ()), saved_paths=paths, first_weights=first_weights
    )


def _announce(plan: Plan, view: ManagedView) -> None:
    """Writes or withdraws the order to prepare the next round.

    It stays once that round begins, as agents may need it.
    """
    coming, written = plan.status.next_round, view.next_order
    if coming is None:
        if written and written.number > plan.status.round:
            plan.actions.append(Announce(None))
    elif written is None or (written.number, written.preparation) != (coming.round, coming.preparation or 0):
        order = Round(coming.round, preparation=coming.preparation or 0)
        if members := {name: view.registrations[name] for name in coming.members or ()}:
            first = next(iter(members.values()))
            order = replace(order, members=_rows(members), host=first.host, port=first.next_port)
        plan.actions.append(Announce(_with_mode(plan, order)))


def _stop(plan: Plan, view: ManagedView) -> Stop | None:
    """Returns how the latest round is to be stopped, or None if it is to keep running."""
    if rounds.all_finished(plan):
        return "exit"
    verdict = plan.status.history[-1].verdict
    if verdict is None:
        return plan.stop
    return "drain" if verdict in _PLANNED and not _has_lost_a_member(plan, view) else "abort"


def _has_lost_a_member(plan: Plan, view: ManagedView) -> bool:
    """Whether a member died in this round. A collective checkpoint would then hang for the whole grace period."""
    pods = plan.snapshot.pods
    dead = {pod: r for pod, r in view.registrations.items() if pod in pods and pods[pod].phase is Phase.ENDED}
    dead |= {pod: r for pod, r in view.expired.items() if view.silence(pod) >= plan.spec.heartbeat_timeout_seconds}
    dead |= {pod: view.registrations[pod] for pod in witnesses.not_waited_for(plan, view) & view.joined}
    return any(report.running and report.round == plan.status.round for report in dead.values())


def _start(plan: Plan, view: ManagedView) -> Round | None:
    """Builds the order to start the round. Returns None if a member is not in this etcd yet, or all have the order."""
    status, registrations = plan.status, view.registrations
    members = {w.name: registrations[w.name] for w in status.ranked_workers if w.name in registrations}
    if len(members) < status.history[-1].nodes or all(report.round >= status.round for report in members.values()):
        return None
    first, preparation = next(iter(members.values())), status.history[-1].preparation or 0
    is_prepared = all(report.prepared == preparation or report.round >= status.round for report in members.values())
    return Round(
        number=status.round,
        grace=plan.spec.grace_seconds,
        members=_rows(members),
        host=first.host,
        port=first.next_port if preparation and first.round < status.round else first.port,
        cause=status.history[-1].cause,
        restarts=status.failures,
        max_restarts=plan.spec.failure_policy.backoff_limit,
        steps=status.progress.step if status.progress else 0,
        preparation=preparation if is_prepared else 0,
        traced_step=status.not_finite.step if status.not_finite else 0,
        skipped_steps=tuple(status.skipped_steps.latest if status.skipped_steps else ()),
    )


def _rows(members: dict[str, Registration]) -> Members:
    return tuple((pod, report.procs, report.role) for pod, report in members.items())
