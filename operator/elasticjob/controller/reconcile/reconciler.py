"""One job's loop: observe, decide, write the status, act."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

from aiolimiter import AsyncLimiter
from prometheus_client import Counter, Histogram

from elasticjob.api.job import ElasticJob
from elasticjob.api.model import Json
from elasticjob.api.status import Status
from elasticjob.api.terms import Reason
from elasticjob.controller.cluster.facts import ClusterFacts
from elasticjob.controller.kube.client import ApiError, Kube
from elasticjob.controller.kube.throttle import JobThrottle
from elasticjob.controller.reconcile import diagnostics
from elasticjob.controller.reconcile.act import Actor
from elasticjob.controller.reconcile.dispatch import Dispatcher
from elasticjob.controller.reconcile.etcd_link import EtcdLink
from elasticjob.controller.reconcile.events import EventQueue
from elasticjob.controller.reconcile.job_cache import JobCache
from elasticjob.controller.reconcile.job_log import JobLog
from elasticjob.controller.reconcile.observe import PodObserver
from elasticjob.controller.reconcile.scheduling import Scheduling
from elasticjob.controller.reconcile.wakeups import Wakeups
from elasticjob.controller.rules.decide import decide
from elasticjob.controller.rules.job.decision import Decision
from elasticjob.controller.rules.job.snapshot import Snapshot
from elasticjob.controller.rules.launchers.progress import PROGRESS_SECONDS
from elasticjob.controller.settings import Settings

DURATIONS = Histogram(
    "elasticjob_reconcile_seconds", "One pass over a job, without the work that it leaves running.", registry=None
)
ERRORS = Counter("elasticjob_reconcile_errors", "Passes and actions that failed, and are retried.", registry=None)

STUCK_SECONDS = 60  # far more than any request's timeout
# Workers can wake their job at will. So it has ten passes a second, or two that write, and can save up for 20 s.
_PASSES = (200, 20)
_WRITE_COST = 5
_LONGEST_RETRY = 10


class Reconciler:
    """Makes passes over one job, each when something wakes it. Each job has its own, so none can hold up another."""

    def __init__(
        self, body: Json, api: Kube, throttle: JobThrottle, settings: Settings, facts: ClusterFacts, tunnelled: bool
    ) -> None:
        metadata, api = body["metadata"], api.throttled_by(throttle.permit)
        self.name = f"{metadata['namespace']}/{metadata['name']}"
        self.job: ElasticJob | None = None  # as of the latest pass
        self._log, self._wakeups = JobLog(self.name), Wakeups()
        self.wake = self._wakeups.wake
        self.wake("its loop has started")
        self.cache = JobCache(body, api, settings, facts, self.wake)
        self._api, self._throttle, self._settings, self._facts = api, throttle, settings, facts

        self._pace, self._cost = AsyncLimiter(*_PASSES), 1
        self._began_at: float | None = None  # of the pass that is under way
        self._observer = PodObserver(facts.machines.removal_taint)
        self._warnings = diagnostics.CreationWarnings(api, metadata["namespace"])
        self._link = EtcdLink(api, throttle, tunnelled, self.wake)
        self._scheduling = Scheduling(api, settings, facts, self.wake)
        actor = Actor(api, settings, facts, self.cache, self._link, self._scheduling, self._log)
        self._dispatcher = Dispatcher(actor, EventQueue(api, self._log), self.wake, self._note_error)

    @property
    def stuck(self) -> bool:
        """Whether a pass has gone on for too long without a request, which fails the liveness probe."""
        began_at = self._began_at
        return began_at is not None and time.monotonic() - max(began_at, self._throttle.last_used) > STUCK_SECONDS

    def retry_creations(self) -> None:
        """Ends the pause that follows a refused creation."""
        self._dispatcher.create_again_at = 0.0

    async def run(self) -> None:
        """Makes passes until the job is gone. Owner references clear up after it."""
        retry = 0.0
        try:
            while not self.cache.gone:
                await self._pace.acquire(self._cost)
                self._log.debug("woken: %s", "; ".join(self._wakeups.take()) or "a deadline, or a retry")
                try:
                    with self._timed():
                        pause = await self._reconcile()
                except Exception as error:
                    retry = min(max(2 * retry, 0.25), _LONGEST_RETRY)
                    self._note_error(error)
                    await asyncio.sleep(retry)
                    continue
                retry = 0.0
                await self._wakeups.wait(pause)
        finally:
            self._dispatcher.close()
            self._link.close()
            self._scheduling.close()

    def _note_error(self, error: Exception) -> None:
        ERRORS.inc()
        self._log.warning("will retry: %s", error, exc_info=not isinstance(error, ApiError))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._began_at = time.monotonic()
        try:
            with DURATIONS.time():
                yield
        finally:
            self._began_at = None

    async def _reconcile(self) -> float:
        """One pass. Returns the longest that the next may wait."""
        cache, job = self.cache, self.cache.job
        self._throttle.urgent = bool(job.status.round) and job.status.completion_time is None and not job.spec.suspend
        await cache.refresh()
        if cache.gone:
            return 0
        body, job = cache.body, cache.job
        self.job = job
        decision = await self._decide(await self._observe(job))
        wake_at = time.monotonic() + (decision.wake_in or math.inf)

        changed = decision.status != job.status
        if changed and self._throttle.writes_are_scarce and _differ_only_in_progress(decision.status, job.status):
            changed, wake_at = False, min(wake_at, time.monotonic() + PROGRESS_SECONDS)
        self._cost = _WRITE_COST if changed else 1
        if changed and not await cache.write_status(body, decision.status):
            self._log.debug("the job has changed meanwhile, so that decision is void")
            return 0
        self._log.debug("wrote the status" if changed else "left the status as it is")
        job = job.model_copy(update={"status": decision.status})
        await self._dispatcher.dispatch(job, decision)

        deadlines = [wake_at, cache.relist_at, self._dispatcher.create_again_at or math.inf]
        if self._warnings.waiting:
            deadlines.append(time.monotonic() + diagnostics.STUCK_SECONDS)
        return min(deadlines) - time.monotonic()

    async def _observe(self, job: ElasticJob) -> Snapshot:
        clock = time.monotonic()
        pods = self._observer.observe(self.cache.caches["pods"], datetime.now(UTC), clock, job.spec.trainer["name"])
        pods = await self._warnings.add_to(pods, clock)
        self._facts.etcd_needs_a_user |= any(
            p.problem and p.problem.reason == Reason.RUNS_AS_ROOT for p in pods.values()
        )
        return Snapshot(
            job,
            pods,
            service_address=next((service["spec"]["clusterIP"] for service in self.cache.caches["services"]), None),
            agent_image=self._settings.agent.image,
            rendezvous=await self._link.view(job, pods),
            refusal=self._dispatcher.refusal,
            routed_to=next(_routes(self.cache.caches["endpointslices"]), None),
            lacks_secret=self.cache.lacks_secret,
            lacks_network_policy="networkpolicies" in self.cache.caches and not self.cache.caches["networkpolicies"],
            workloads=self._scheduling.workloads(job),
            pod_groups=self._scheduling.pod_groups(job),
            machine_start_seconds=self._settings.machine_start_seconds,
        )

    async def _decide(self, snapshot: Snapshot) -> Decision:
        traced = self._log.isEnabledFor(logging.DEBUG)
        decision = decide(snapshot, datetime.now(UTC), traced)
        if decision.logs_wanted:
            logs = await diagnostics.logs(self._api, snapshot.job, decision.logs_wanted)
            decision = decide(replace(snapshot, logs=logs), datetime.now(UTC), traced)
        for line in decision.trace:
            self._log.debug("rule %s", line)
        return decision


def _routes(slices: Iterable[Json]) -> Iterator[str]:
    return (endpoint["addresses"][0] for found in slices for endpoint in found.get("endpoints") or [])


def _differ_only_in_progress(new: Status, old: Status) -> bool:
    """Whether only the progress changed in an open round, so that the write can wait.

    Between rounds it can't: the next round counts from `status.progress.step`.
    """
    return new.open_round is not None and new.model_copy(update={"progress": old.progress}) == old
