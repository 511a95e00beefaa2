"""The one way in which a worker leaves the roster, and the notice that comes first in a planned change."""

from collections.abc import Iterable
from enum import Enum, auto

from elasticjob.api.status import Departure, Worker
from elasticjob.api.terms import Verdict
from elasticjob.controller.rules.job import rounds
from elasticjob.controller.rules.job.plan import Plan


class Why(Enum):
    """Why a worker leaves."""

    LOST = auto()  # its pod was deleted or disrupted
    EVICTED = auto()  # its heartbeats stopped
    UNLINKED = auto()  # it and another worker can't reach each other
    SCALED_DOWN = auto()
    RECLAIMED = auto()  # Kueue wants its quota back
    SLOW = auto()
    FAILED = auto()  # it or its machine is to blame for a failure, whose judgement gives the round its verdict
    UNNEEDED = auto()  # it was in no round, or the round is over for all


_VERDICTS = {
    Why.LOST: Verdict.POD_LOST,
    Why.EVICTED: Verdict.NODE_EVICTED,
    Why.UNLINKED: Verdict.LINK_BROKEN,
    Why.SLOW: Verdict.NODE_SLOW,
    Why.SCALED_DOWN: Verdict.SCALED_DOWN,
    Why.RECLAIMED: Verdict.QUOTA_RECLAIMED,
}


def give_notice(plan: Plan, workers: Iterable[Worker], why: Why, detail: str | None = None) -> None:
    """Marks members as leaving, for `changes.carry_out` to retire. Workers that are not training go at once."""
    idle = []
    for worker in workers:
        if plan.launcher.takes_orders and plan.status.open_round and worker.is_member:
            worker.leaving = worker.leaving or Departure(verdict=_VERDICTS[why].value, detail=detail)
        else:
            idle.append(worker)
    retire_all(plan, idle, why, detail)


def retire(plan: Plan, worker: Worker, why: Why, detail: str | None = None) -> None:
    """Takes a worker off the roster, and ends its round if it is a member. `children.converge` deletes its pod."""
    retire_all(plan, [worker], why, detail)


def retire_all(plan: Plan, workers: Iterable[Worker], why: Why, detail: str | None = None) -> None:
    """Like `retire`, in one pass over the roster."""
    leaving = {worker.name: worker for worker in workers}
    if why in _VERDICTS and any(worker.is_member for worker in leaving.values()):
        rounds.end_by_loss(plan, _VERDICTS[why], detail)
    if why is Why.EVICTED:
        plan.unresponsive.update(leaving)
    plan.status.workers = [worker for worker in plan.status.workers if worker.name not in leaving]
