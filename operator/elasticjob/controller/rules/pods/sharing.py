"""How a job keeps its minimum against other jobs, and how it avoids a deadlock with them."""

import hashlib

from elasticjob.api.status import Wait
from elasticjob.api.terms import Reason
from elasticjob.controller.rules.job import holders
from elasticjob.controller.rules.job.plan import Plan, by_choice
from elasticjob.controller.rules.job.retirement import Why, retire_all
from elasticjob.controller.rules.job.rounds import count
from elasticjob.controller.rules.job.snapshot import Phase
from elasticjob.controller.rules.pods import roster, store

_SHORTEST_PAUSE = 5  # the others need this long to take the room
_LONGEST_PAUSE = 120


@by_choice
def protect_minimum(plan: Plan) -> None:
    """Replaces surplus pods that the minimum now needs, one at a time, because a pod's priority can't change."""
    workers = plan.status.staying_workers
    is_full = len(workers) >= plan.spec.wanted_pods and not roster.is_ending(plan)
    if is_full and roster.missing_from_minimum(plan) > 0 and all(w.joined for w in workers if not w.surplus):
        surplus = [worker for worker in workers if worker.surplus]
        if not any(holders.can_do_without(plan, worker) for worker in surplus):
            return
        roster.remove(plan, surplus, 1)
        roster.add(plan, surplus=False)
        plan.note(Reason.SURPLUS_REPLACED, "Replacing a surplus pod with one that other jobs can't preempt.")


@by_choice
def enforce_gang_timeout(plan: Plan) -> None:
    """Frees the job's nodes once it has held only part of its minimum for gangTimeoutSeconds."""
    status, limit = plan.status, plan.spec.scheduling.gang_timeout_seconds
    pods = [pod for _, pod in plan.workers_with_pods()]
    held, needed = sum(pod.phase is not Phase.UNSCHEDULED for pod in pods), plan.spec.fewest_nodes
    no_room = plan.snapshot.refusal or any(pod.phase is Phase.UNSCHEDULED and pod.problem for pod in pods)
    kept = holders.holder_of_unsaved_state(plan) if limit and no_room else None
    if not (limit and no_room and bool(kept) < held < needed) or status.open_round or roster.is_ending(plan):
        status.short_since = None
        return
    status.short_since = status.short_since or plan.now
    if not plan.elapsed_since(status.short_since, limit) or holders.unheard(plan):
        return
    pause = _pause(plan, limit)
    status.short_since = None
    status.set_wait(Wait(Reason.GANG_TIMEOUT, plan.after(pause)))
    if plan.launcher.outlives_etcd:
        retire_all(plan, [worker for worker in status.workers if worker is not kept], Why.UNNEEDED)
    else:
        store.start_afresh(plan)
    held_for = f"The job held {held} of the {count(needed, 'node')} it needs for {limit} s."
    but = f" but for pod {kept.name}, which has unsaved steps" if kept else ""
    plan.warn(Reason.GANG_TIMEOUT, f"{held_for} Freeing them{but}, to try again in {pause:.0f} s.")


def _pause(plan: Plan, limit: int) -> float:
    """How long to wait before trying again. It differs by job and by try, or the same jobs would collide again."""
    share = hashlib.sha256(f"{plan.snapshot.job.metadata.uid}/{plan.status.pods_named}".encode()).digest()[0] / 255
    return _SHORTEST_PAUSE + share * min(max(limit, 2 * _SHORTEST_PAUSE), _LONGEST_PAUSE)
