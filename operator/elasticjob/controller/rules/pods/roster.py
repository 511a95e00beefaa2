"""Keeps the roster in step with the pods, and at the wanted size."""

from elasticjob.api.status import Worker, WorkerState
from elasticjob.api.terms import Reason
from elasticjob.controller.rules.job import differences, holders, rounds, waits
from elasticjob.controller.rules.job.plan import Plan, by_choice
from elasticjob.controller.rules.job.retirement import Why, give_notice
from elasticjob.controller.rules.job.snapshot import Phase
from elasticjob.controller.rules.pods import quota

_PROGRESS = {state: order for order, state in enumerate(WorkerState)}


def follow_pods(plan: Plan) -> None:
    """Move each worker's state forward. It never moves back."""
    members = plan.view.joined if plan.view else frozenset()
    for worker, pod in plan.workers_with_pods():
        worker.node_name = pod.node
        if worker.name in members:
            state = WorkerState.JOINED
        elif pod.phase in (Phase.RUNNING, Phase.ENDED):
            state = WorkerState.STARTING
        else:
            state = WorkerState.PENDING
        if _PROGRESS[state] > _PROGRESS[worker.state]:
            worker.state = state
            if worker.joined and pod.node in plan.status.avoided_nodes:
                plan.status.avoided_nodes.remove(pod.node)


@by_choice
def shrink(plan: Plan) -> None:
    """Drops the workers that are beyond the wanted number. While the state differs between ranks, all members stay."""
    staying = plan.status.staying_workers
    excess = len(staying) - plan.spec.wanted_pods
    if differences.state_differs(plan):
        staying = [worker for worker in staying if not worker.is_member]
        excess = min(excess, len(staying))
    if excess > 0 and not is_ending(plan) and not holders.unheard(plan):
        remove(plan, staying, excess)
        plan.note(Reason.SCALED_DOWN, f"Removing {rounds.count(excess, 'worker')}, to leave {plan.spec.wanted_pods}.")


def remove(plan: Plan, candidates: list[Worker], count: int) -> None:
    """Drops that many of the candidates.

    The first to go are those without the state, and those who don't train. Then come the surplus, those who have come
    least far, and the highest ranks.
    """
    held = holders.holders(plan) or set()
    newest_first = candidates[::-1]
    leaving = sorted(
        newest_first,
        key=lambda w: (w.name in held, w.is_member, not w.surplus, _PROGRESS[w.state], -(w.rank or 0)),
    )
    give_notice(plan, leaving[:count], Why.SCALED_DOWN)


def grow(plan: Plan) -> None:
    """Adds workers up to the wanted number, as far as there is quota, unless the job is backing off or ending."""
    status = plan.status
    if status.open_round and differences.state_differs(plan):  # no new worker could join
        return
    if plan.status.wait or is_ending(plan) or not plan.launcher.may_add_workers(plan):
        return
    has_class, missing = plan.spec.scheduling.surplus_priority_class_name, missing_from_minimum(plan)
    free = quota.free_workloads(plan)
    for number in range(waits.pods_to_keep(plan) - len(status.staying_workers)):
        if number < missing or not status.queue:
            add(plan, surplus=bool(has_class) and number >= missing)
        elif free:
            add(plan, surplus=True, workload=free.pop(0))


def add(plan: Plan, surplus: bool, workload: str | None = None) -> None:
    """Puts a new worker on the roster, under a name that has never been used. Its Workload is else the minimum's."""
    name = plan.snapshot.job.child_name(f"worker-{plan.status.pods_named}")
    workload = workload or (plan.status.queue.workload if plan.status.queue else None)
    plan.status.workers.append(Worker(name=name, surplus=surplus or None, workload=workload))
    plan.status.pods_named += 1


def missing_from_minimum(plan: Plan) -> int:
    """How many more workers should now get the template's own priority, for the job to keep its minimum."""
    needed, workers = plan.spec.fewest_nodes, plan.status.staying_workers
    members = [worker for worker in workers if worker.is_member]
    if plan.status.queue:
        needed = plan.status.queue.nodes
    elif len(members) >= needed and all(member.surplus for member in members):
        needed = min(needed, len(members) - 1)  # each may preempt a member, and one must be left to hold the state
    return needed - sum(not worker.surplus for worker in workers)


def any_is_on_its_way(plan: Plan) -> bool:
    """Whether some worker has yet to join, and nothing is known to keep it from that."""

    def is_on_its_way(worker: Worker) -> bool:
        pod = plan.pod(worker)
        return not worker.joined and not (pod.problem if pod else plan.snapshot.refusal)

    return any(map(is_on_its_way, plan.status.workers))


def is_ending(plan: Plan) -> bool:
    """Whether some process has finished training. From then on, nothing that can be put off interrupts the rest."""
    workers, view = plan.status.workers, plan.managed_view
    if plan.is_closed or any(worker.state is WorkerState.FINISHED for worker in workers):
        return True
    if view is None or plan.status.open_round is None:
        return False
    return any(view.registrations[worker.name].finishing for worker in workers if worker.name in view.joined)


def former_workers_still_run(plan: Plan) -> bool:
    """Whether a dropped worker may still train or write a checkpoint, so that an all-new group has to wait."""
    current = {worker.name for worker in plan.status.workers}
    return any(
        pod.phase is Phase.RUNNING and pod.name not in current and pod.node not in plan.status.avoided_nodes
        for pod in plan.running_workers()
    )
