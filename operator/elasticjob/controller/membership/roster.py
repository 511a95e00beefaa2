"""Adds workers to `status.workers` (the roster), and removes them. The pods are then created or deleted to match.

Every worker leaves through `retire_all`, with a `Why`. In a planned change, `give_notice` comes first.
"""

from collections.abc import Iterable
from enum import Enum, auto

from elasticjob.api.status import Departure, Worker, WorkerState
from elasticjob.api.terms import Verdict
from elasticjob.controller.membership import rounds
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import Phase


class Why(Enum):
    """Why a worker leaves."""

    LOST = auto()  # its pod was deleted or disrupted
    EVICTED = auto()  # its heartbeats stopped
    UNLINKED = auto()  # it and another worker can't reach each other
    SCALED_DOWN = auto()
    RECLAIMED = auto()  # Kueue wants its quota back
    SLOW = auto()
    FAILED = auto()  # it or its machine caused a failure; the failure rules give the round its verdict
    UNNEEDED = auto()  # it was in no round, or the round is over for all


_VERDICTS = {
    Why.LOST: Verdict.POD_LOST,
    Why.EVICTED: Verdict.NODE_EVICTED,
    Why.UNLINKED: Verdict.LINK_BROKEN,
    Why.SLOW: Verdict.NODE_SLOW,
    Why.SCALED_DOWN: Verdict.SCALED_DOWN,
    Why.RECLAIMED: Verdict.QUOTA_RECLAIMED,
}


PROGRESS = {state: order for order, state in enumerate(WorkerState)}


def follow_pods(plan: Plan) -> None:
    """Advances each worker's state to match its pod and its agent. A state never moves back."""
    members = plan.view.joined if plan.view else frozenset()
    for worker, pod in plan.workers_with_pods():
        worker.node_name = pod.node
        if worker.name in members:
            state = WorkerState.JOINED
        elif pod.phase in (Phase.RUNNING, Phase.ENDED):
            state = WorkerState.STARTING
        else:
            state = WorkerState.PENDING
        if PROGRESS[state] > PROGRESS[worker.state]:
            worker.state = state
            if worker.joined and pod.node in plan.status.avoided_nodes:
                plan.status.avoided_nodes.remove(pod.node)


def add(plan: Plan, surplus: bool, workload: str | None = None) -> None:
    """Puts a new worker on the roster, under a name that has never been used.

    Under Kueue it uses `workload`, or by default the job's main Workload.
    """
    name = plan.snapshot.job.child_name(f"worker-{plan.status.pods_named}")
    workload = workload or (plan.status.queue.workload if plan.status.queue else None)
    plan.status.workers.append(Worker(name=name, surplus=surplus or None, workload=workload))
    plan.status.pods_named += 1


def any_is_on_its_way(plan: Plan) -> bool:
    """Whether some worker has yet to join, and no known problem keeps it from joining."""

    def is_on_its_way(worker: Worker) -> bool:
        pod = plan.pod(worker)
        return not worker.joined and not (pod.problem if pod else plan.snapshot.refusal)

    return any(map(is_on_its_way, plan.status.workers))


def former_workers_still_run(plan: Plan) -> bool:
    """Whether a dropped worker may still train or write a checkpoint, so that an all-new group has to wait."""
    current = {worker.name for worker in plan.status.workers}
    return any(
        pod.phase is Phase.RUNNING and pod.name not in current and pod.node not in plan.status.avoided_nodes
        for pod in plan.running_workers()
    )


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
    """Takes a worker off the roster, and ends its round if it is a member. Its pod is then deleted."""
    retire_all(plan, [worker], why, detail)


def retire_all(plan: Plan, workers: Iterable[Worker], why: Why, detail: str | None = None) -> None:
    """Does what `retire` does for several workers, in one pass over the roster."""
    leaving = {worker.name: worker for worker in workers}
    if why in _VERDICTS and any(worker.is_member for worker in leaving.values()):
        rounds.end_by_loss(plan, _VERDICTS[why], detail)
    if why is Why.EVICTED:
        plan.unresponsive.update(leaving)
    plan.status.workers = [worker for worker in plan.status.workers if worker.name not in leaving]
