"""Keeps track of all jobs and their reconcilers."""

import asyncio
from collections.abc import Callable

from elasticjob.api.job import ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.children.facts import ClusterFacts
from elasticjob.controller.children.job_cache import StoredJob
from elasticjob.controller.loop.reconciler import Reconciler
from elasticjob.controller.objects.common import owner_uid


class JobRegistry:
    """Routes the watches' events to each job's reconciler.

    Every replica knows all jobs, so that it can take over at once. Only the leader runs their reconcilers.
    """

    def __init__(self, new_reconciler: Callable[[StoredJob], Reconciler], facts: ClusterFacts) -> None:
        self._new_reconciler, self._facts = new_reconciler, facts
        self._stored: dict[str, StoredJob] = {}
        self._running: dict[str, tuple[Reconciler, asyncio.Task[None]]] = {}
        self._leading = False

    def led_jobs(self) -> list[ElasticJob]:
        """Returns the jobs that this replica runs, which is none unless it leads. Any thread may ask."""
        return [job for reconciler, _ in list(self._running.values()) if (job := reconciler.backend.job)]

    def stuck_jobs(self) -> list[str]:
        return [reconciler.name for reconciler, _ in self._running.values() if reconciler.stuck]

    def job_event(self, body: Json, kind: str | None) -> None:
        """Handles a job's watch event.

        `kind` is None for a listing, which kopf makes at first and after missed events.
        """
        uid = body["metadata"]["uid"]
        reconciler, task = self._running.get(uid, (None, None))
        if kind == "DELETED":
            self._stored.pop(uid, None)
            if task:
                task.cancel()
            return
        if reconciler:
            reconciler.cache.job_changed(body)
        self._stored[uid] = reconciler.cache.stored if reconciler else StoredJob(body)  # one copy serves both
        if self._leading and not reconciler:
            self._start(uid)

    def child_event(self, plural: str, body: Json, kind: str | None) -> None:
        """Passes a child's event to the job that owns it."""
        # A reconciler that starts later lists its children itself.
        reconciler, _ = self._running.get(owner_uid(body) or "", (None, None))
        if reconciler:
            reconciler.cache.child_changed(plural, body, deleted=kind == "DELETED")
            if kind is None:
                reconciler.cache.require_listing()
            elif kind == "DELETED":
                reconciler.backend.retry_creations()  # it may have freed some quota

    async def lead(self) -> None:
        """Runs a reconciler for each job until cancelled.

        Each call makes new ones, as another leader may have acted.
        """
        self._leading = True
        try:
            for uid in self._stored:
                self._start(uid)
            async with asyncio.TaskGroup() as watches:
                watches.create_task(self._facts.machines.watch(self._wake_jobs_on))
                watches.create_task(self._facts.budgets.watch(self._wake_jobs_in))
        finally:
            self._leading = False
            tasks = [task for _, task in self._running.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _wake_jobs_on(self, node: str) -> None:
        for reconciler, _ in self._running.values():
            if any(pod["spec"].get("nodeName") == node for pod in reconciler.cache.caches["pods"]):
                reconciler.wake(f"{node} is to be left")

    def _wake_jobs_in(self, namespace: str) -> None:
        for reconciler, _ in self._running.values():
            if reconciler.cache.stored.namespace == namespace:
                reconciler.wake("a PodDisruptionBudget has changed")

    def _start(self, uid: str) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            del self._running[uid]
            self._facts.jobs -= 1
            if not task.cancelled():  # the job is gone, though no watch may have said so
                self._stored.pop(uid, None)

        reconciler = self._new_reconciler(self._stored[uid])
        task = asyncio.create_task(reconciler.run())
        task.add_done_callback(forget)
        self._running[uid] = reconciler, task
        self._facts.jobs += 1
