"""Keeps a job at the size that it wants, and keeps other jobs from preempting its minimum."""

from elasticjob.api.status import Worker
from elasticjob.api.terms import Reason
from elasticjob.controller.membership import holders, roster
from elasticjob.controller.membership.roster import Why, give_notice
from elasticjob.controller.planning import waits
from elasticjob.controller.planning.decision import Scale
from elasticjob.controller.planning.plan import Plan, by_choice
from elasticjob.controller.planning.snapshot import can_wait
from elasticjob.controller.planning.text import count


def set_replicas(plan: Plan) -> None:
    """Sets `replicas` for a PodDisruptionBudget, and has it follow `maxNodes` until somebody else changes it.

    The job's `scale` subresource fails while it is unset, and the budget then refuses every eviction.
    """
    spec, status = plan.snapshot.job.spec, plan.status
    if spec.replicas is None:
        status.default_replicas = spec.max_nodes if plan.snapshot.has_budget else None
    else:
        status.default_replicas = spec.replicas if status.follows_max_nodes(spec) else None
    if status.default_replicas and spec.replicas != spec.max_nodes:
        plan.actions.append(Scale(spec.max_nodes))


@by_choice
def shrink(plan: Plan) -> None:
    """Drops the workers that are beyond the wanted number. While the state differs between ranks, all members stay."""
    staying = plan.status.staying_workers
    excess = len(staying) - plan.spec.wanted_pods - len(awaiting_replacements(plan))
    if holders.state_differs(plan):
        staying = [worker for worker in staying if not worker.is_member]
        excess = min(excess, len(staying))
    if excess > 0 and not plan.is_ending and not holders.unheard(plan):
        remove(plan, staying, excess)
        plan.note(Reason.SCALED_DOWN, f"Removing {count(excess, 'worker')}, to leave {plan.spec.wanted_pods}.")


def remove(plan: Plan, candidates: list[Worker], count: int) -> None:
    """Drops `count` of the candidates.

    Workers without the state go first, and then those that are not training. Ties go to surplus pods, then to pods at
    an earlier stage of starting, and then to the highest ranks.
    """
    held = holders.holders(plan) or set()
    newest_first = candidates[::-1]
    leaving = sorted(
        newest_first,
        key=lambda w: (w.name in held, w.is_member, not w.surplus, roster.PROGRESS[w.state], -(w.rank or 0)),
    )
    give_notice(plan, leaving[:count], Why.SCALED_DOWN)


def grow(plan: Plan) -> None:
    """Adds workers up to the wanted number. Under Kueue, `admission.add_surplus` adds those above the minimum."""
    has_class, missing = plan.spec.scheduling.surplus_priority_class_name, missing_from_minimum(plan)
    for number in range(min(room(plan), missing) if plan.status.queue else room(plan)):
        roster.add(plan, surplus=bool(has_class) and number >= missing)


def room(plan: Plan) -> int:
    """Returns how many workers may be added now. None may while the job waits or ends, or if none could join."""
    is_fixed = plan.status.open_round and holders.state_differs(plan)
    if is_fixed or plan.status.wait or plan.is_ending or not plan.launcher.may_add_workers(plan):
        return 0
    return max(0, waits.pods_to_keep(plan, len(awaiting_replacements(plan))) - len(plan.status.staying_workers))


def awaiting_replacements(plan: Plan) -> list[Worker]:
    """Returns the members that train on a machine that is to go. The job has one more pod for each of those."""
    members = (pair for pair in plan.workers_with_pods() if pair[0].is_member and not pair[0].leaving)
    on_those = [worker for worker, pod in members if pod.reason_to_leave and can_wait(pod.reason_to_leave)]
    return on_those if plan.launcher.takes_orders else []


@by_choice
def protect_minimum(plan: Plan) -> None:
    """Replaces surplus pods that the minimum now needs, one at a time, because a pod's priority can't change."""
    workers = plan.status.staying_workers
    is_full = len(workers) >= plan.spec.wanted_pods and not plan.is_ending
    if is_full and missing_from_minimum(plan) > 0 and all(w.joined for w in workers if not w.surplus):
        surplus = [worker for worker in workers if worker.surplus]
        if not any(holders.can_do_without(plan, worker) for worker in surplus):
            return
        remove(plan, surplus, 1)
        roster.add(plan, surplus=False)
        plan.note(Reason.SURPLUS_REPLACED, "Replacing a surplus pod with one that other jobs can't preempt.")


def missing_from_minimum(plan: Plan) -> int:
    """Returns how many more workers now need the template's own priority, for the job to keep its minimum."""
    needed, workers = plan.spec.fewest_nodes, plan.status.staying_workers
    members = [worker for worker in workers if worker.is_member]
    if plan.status.queue:
        needed = plan.status.queue.nodes
    elif len(members) >= needed and all(member.surplus for member in members):
        needed = min(needed, len(members) - 1)  # each may preempt a member, and one must be left to hold the state
    return needed - sum(not worker.surplus for worker in workers)
