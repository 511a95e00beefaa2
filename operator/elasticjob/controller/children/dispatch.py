"""Carries out a decision's actions: writes to etcd at once, and the rest in the background.

A write to the job's etcd stops or starts training, so the pass waits for it. Creations, deletions and Events can take
any time, behind a webhook or a quota, so further passes are made while they go on.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence

from elasticjob.api.job import ElasticJob
from elasticjob.api.terms import Reason
from elasticjob.controller.children.act import Actor
from elasticjob.controller.children.events import EventQueue
from elasticjob.controller.kube.backoff import Backoff
from elasticjob.controller.kube.client import RefusedError
from elasticjob.controller.planning.children import Child, Kind
from elasticjob.controller.planning.decision import (
    Action,
    Create,
    Decision,
    Delete,
    DeleteJob,
    Edit,
    Order,
    Scale,
    Update,
    describe,
)
from elasticjob.controller.planning.snapshot import Problem

_DELETION_HEAD_START = 1
_CHILDREN, _EVENTS = "children", "events"


class Dispatcher:
    """Runs one job's actions. Nothing is queued: a later pass asks again for whatever is still needed."""

    def __init__(
        self, actor: Actor, events: EventQueue, wake: Callable[[str], None], on_error: Callable[[Exception], None]
    ) -> None:
        self.refusal: Problem | None = None  # the API server's answer to the last child that it would not create
        self.create_again_at = 0.0
        self._actor, self._events, self._wake, self._on_error = actor, events, wake, on_error
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._of_creations, self._of_others = Backoff(), Backoff()
        self._last_tried: object = None
        self._last_batch: Sequence[Action] = ()
        self._was_put_off = False

    async def dispatch(self, job: ElasticJob, decision: Decision) -> None:
        """Writes to etcd, and starts the other actions in the background."""
        orders, edits, removals, children = _by_speed(decision.actions)
        self._events.add(job, decision.events)
        await self._actor.act(job, orders)
        removing = [self._start_alone(job, action) for action in removals]
        if edits and removing:  # a torchrun that is removed from the rendezvous while it runs would join again
            await asyncio.wait(removing, timeout=_DELETION_HEAD_START)
        await self._actor.act(job, edits)
        self._change_children_if_due(job, children)
        if decision.events:
            self._start(_EVENTS, self._events.post)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _start(self, name: str, work: Callable[..., Coroutine[None, None, None]], *more: object) -> asyncio.Task[None]:
        """Starts the work as a task, unless a task of the same name is still running. Returns that task."""

        async def run() -> None:
            try:
                await work(*more)
            finally:
                del self._tasks[name]

        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(run())
        return self._tasks[name]

    def _start_alone(self, job: ElasticJob, action: Action) -> asyncio.Task[None]:
        return self._start(describe(action), self._act_alone, job, action)

    async def _act_alone(self, job: ElasticJob, action: Action) -> None:
        try:
            await self._actor.act(job, [action])
            self._of_others.reset()
        except Exception as error:
            self._on_error(error)
            await asyncio.sleep(self._of_others.after(error))
            self._wake(f"{describe(action)} failed")

    def _change_children_if_due(self, job: ElasticJob, actions: Sequence[Action]) -> None:
        """Starts the actions as one batch, unless the last batch is still running or a back-off has not ended.

        Batches never overlap, so no child is created twice.
        """
        # A pod that was added since the refusal may well be accepted, so it does not wait for the back-off.
        attempt = job.status.pods_named, job.status.rendezvous_count, job.status.completion_time
        if _CHILDREN in self._tasks:
            self._was_put_off = True
        elif not actions:
            self._of_creations.reset()
            self.create_again_at = 0.0
            self._set_refusal(None)
        elif time.monotonic() >= self.create_again_at or attempt != self._last_tried:
            self._last_tried, self._was_put_off, self.create_again_at = attempt, False, 0.0
            self._last_batch = actions
            self._start(_CHILDREN, self._change_children, job, actions)
        for action in actions:
            if _cannot_wait(action) and action not in self._last_batch:
                self._start_alone(job, action)

    async def _change_children(self, job: ElasticJob, actions: Sequence[Action]) -> None:
        try:
            await self._actor.act(job, actions)
        except Exception as error:
            if isinstance(error, RefusedError):
                self._set_refusal(Problem(Reason.CREATE_REFUSED, str(error)))
            else:
                self._on_error(error)
            self.create_again_at = time.monotonic() + self._of_creations.after(error)
            self._wake("a creation failed")
        else:
            self._of_creations.reset()
            self._set_refusal(None)
            if self._was_put_off:
                self._wake("its children have been created")
        finally:
            self._last_batch = ()

    def _set_refusal(self, refusal: Problem | None) -> None:
        if refusal != self.refusal:
            self.refusal = refusal
            self._wake("a creation was refused, or is no longer")


def _cannot_wait(action: Action) -> bool:
    """Whether the action goes ahead of a slow or refused pod.

    Agents that can't find a new etcd would be evicted, and a Workload's update may free quota for another job.
    """
    match action:
        case Create(Child(Kind.ENDPOINT_SLICE)) | Update(Child(Kind.ENDPOINT_SLICE | Kind.WORKLOAD)):
            return True
    return False


def _by_speed(actions: Sequence[Action]) -> tuple[list[Action], list[Action], list[Action], list[Action]]:
    """Splits the actions into orders, torchrun edits, removals that start at once, and changes to other children."""
    orders, edits, removals, children = groups = list[Action](), list[Action](), list[Action](), list[Action]()
    for action in actions:
        match action:
            case Edit():
                edits.append(action)
            case Delete() | DeleteJob() | Scale() | Update(Child(Kind.POD)):
                removals.append(action)
            case _:
                (orders if isinstance(action, Order) else children).append(action)
    return groups
