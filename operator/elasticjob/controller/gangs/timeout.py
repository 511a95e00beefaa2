"""Frees the nodes of a job that has only a part of its minimum, so that two jobs can't wait for each other."""

import hashlib

from elasticjob.api.status import Wait
from elasticjob.api.terms import Reason
from elasticjob.controller.etcd import upkeep
from elasticjob.controller.membership import holders
from elasticjob.controller.membership.roster import Why, retire_all
from elasticjob.controller.planning.plan import Plan, by_choice
from elasticjob.controller.planning.snapshot import Phase
from elasticjob.controller.planning.text import count

_SHORTEST_PAUSE = 5  # the others need this long to take the room
_LONGEST_PAUSE = 120


@by_choice
def enforce_gang_timeout(plan: Plan) -> None:
    """Frees the job's nodes once it has held only part of its minimum for gangTimeoutSeconds."""
    status, limit = plan.status, plan.spec.scheduling.gang_timeout_seconds
    pods = [pod for _, pod in plan.workers_with_pods()]
    held, needed = sum(pod.phase is not Phase.UNSCHEDULED for pod in pods), plan.spec.fewest_nodes
    no_room = plan.snapshot.refusal or any(pod.phase is Phase.UNSCHEDULED and pod.problem for pod in pods)
    kept = holders.holder_of_unsaved_state(plan) if limit and no_room else None
    if not (limit and no_room and bool(kept) < held < needed) or status.open_round or plan.is_ending:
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
        upkeep.start_afresh(plan)
    held_for = f"The job held {held} of the {count(needed, 'node')} it needs for {limit} s."
    but = f" except for pod {kept.name}, which has unsaved steps" if kept else ""
    plan.warn(Reason.GANG_TIMEOUT, f"{held_for} Freeing them{but}, to try again in {pause:.0f} s.")


def _pause(plan: Plan, limit: int) -> float:
    """Returns the seconds to wait before retrying.

    They vary by job and attempt, or the same jobs would collide again.
    """
    share = hashlib.sha256(f"{plan.snapshot.job.metadata.uid}/{plan.status.pods_named}".encode()).digest()[0] / 255
    return _SHORTEST_PAUSE + share * min(max(limit, 2 * _SHORTEST_PAUSE), _LONGEST_PAUSE)
