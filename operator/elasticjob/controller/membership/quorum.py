"""Decides when a Managed job's next round begins after the previous one has stopped, and who is in it."""

from elasticjob.api.status import Worker
from elasticjob.api.terms import Verdict
from elasticjob.controller.membership import holders, roster, rounds, topology, witnesses
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.snapshot import Phase
from elasticjob.controller.planning.view import ManagedView


@with_view
def form_round(plan: Plan, view: ManagedView) -> None:
    """Begins a round once the last has wound down and enough workers are ready. Survivors keep their order."""
    status = plan.status
    if status.open_round or rounds.all_finished(plan) or not _all_are_idle(plan, view):
        return
    failed = status.history and status.history[-1].verdict in (Verdict.WORKER_FAILED, Verdict.FAILURE_IGNORED)
    # If the pod that failed has gone, the back-off delays only its replacement.
    if failed and rounds.is_whole(plan) and plan.status.wait:
        return
    survivors = status.ranked_workers
    may_grow = not (holders.state_differs(plan) and plan.spec.size_with(len(survivors)))
    newcomers = witnesses.newcomers(plan, view) if may_grow else []
    size = plan.spec.size_with(len(survivors) + len(newcomers))
    # Survivors are losing time, so they wait for nobody.
    if size and (survivors or (batch_is_complete(plan, view, newcomers) and not roster.former_workers_still_run(plan))):
        _begin_with_a_holder(plan, view, [worker.name for worker in (*survivors, *newcomers)], size)


def _begin_with_a_holder(plan: Plan, view: ManagedView, candidates: list[str], size: int) -> None:
    """Begins a round of the first `size` candidates, including a holder.

    It waits if the only one is silent or saving.
    """
    members, held = candidates[:size], holders.holders(plan)
    if holders.unheard(plan) or _is_a_leaver_saving(plan, view, held or set()):
        return
    if held and held.isdisjoint(members):
        if held.isdisjoint(candidates):
            return
        members[-1] = next(name for name in candidates if name in held)
    members = topology.in_order(plan, members)
    rounds.begin(plan, members, at_least=max(view.registrations[name].round for name in members) + 1)


def _is_a_leaver_saving(plan: Plan, view: ManagedView, held: set[str]) -> bool:
    """Whether a dropped pod has a full state that the workers in `held` lack, and so saves it before it exits.

    A worker that has missed a round has an older state. One of the same round is at most a step behind, which is not
    worth a wait.
    """
    kept = [view.registrations[name] for name in held]
    leavers = view.registrations.keys() - {worker.name for worker in plan.status.workers}
    running = {pod.name for pod in plan.running_pods() if pod.phase is Phase.RUNNING}
    reports = (view.registrations[name] for name in (leavers & running) - witnesses.not_waited_for(plan, view))
    whole = ((r.state_round, r.state_step) for r in reports if r.state_step is not None and not r.state_is_sharded)
    return any(all(r.state_round < number and (r.state_step or 0) < step for r in kept) for number, step in whole)


def _all_are_idle(plan: Plan, view: ManagedView) -> bool:
    """Whether no process of the last round is left, and each agent offers a TCPStore that no round has used."""
    registrations, number = view.registrations, plan.status.round
    absent = witnesses.not_waited_for(plan, view)
    for worker in [worker for worker in plan.status.workers if worker.name not in absent]:
        report, pod = registrations.get(worker.name), plan.pod(worker)
        if worker.joined and (report is None or report.running or report.round < number or pod is None or pod.exit):
            return False
    # One that is leaving may still be writing its part of a checkpoint.
    pods = plan.snapshot.pods
    return not any(
        report.running and report.round == number and not (name in pods and pods[name].phase is Phase.ENDED)
        for name, report in registrations.items()
        if name not in absent
    )


def batch_is_complete(plan: Plan, view: ManagedView, arrived: list[Worker]) -> bool:
    """Whether to stop waiting for more newcomers. One round for all of them costs less than one for each."""
    is_enough = len(plan.status.ranked_workers) + len(arrived) >= plan.spec.size_with(plan.spec.wanted_nodes)
    if is_enough or not roster.any_is_on_its_way(plan):
        return True
    return plan.elapsed(max(view.unchanged_for[worker.name] for worker in arrived), plan.snapshot.timeouts.newcomers)
