"""One job's loop: observe, decide, write the status, act. Each job has its own, so none can hold up another."""

import asyncio
import logging
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime

from aiolimiter import AsyncLimiter
from prometheus_client import Counter, Histogram

from elasticjob.api.job import JOB_NAME_LABEL, PLURAL, ElasticJob
from elasticjob.api.model import Json
from elasticjob.api.status import Status
from elasticjob.controller import inquiries, kube
from elasticjob.controller.act import CREATIONS, Actor, RefusedError
from elasticjob.controller.cache import Cache, version
from elasticjob.controller.children.common import owner_uid
from elasticjob.controller.decide import decide
from elasticjob.controller.decision import Action
from elasticjob.controller.gate import Gate
from elasticjob.controller.kube import ApiError, Kube
from elasticjob.controller.link import Link
from elasticjob.controller.observe import PodObserver, trim_pod
from elasticjob.controller.settings import Settings
from elasticjob.controller.snapshot import Problem, Snapshot

log = logging.getLogger(__name__)

DURATIONS = Histogram("elasticjob_reconcile_seconds", "One pass over a job, with its requests.", registry=None)
ERRORS = Counter("elasticjob_reconcile_errors", "Passes that failed, and are retried.", registry=None)

WATCHED_CHILDREN = ("pods", "services")
STUCK_SECONDS = 60  # far more than any request's timeout
# Workers can wake their job at will. So it has ten passes a second, or two that write, and can save up for 20 s.
_PASSES = (200, 20)
_WRITE_COST = 5
_RELIST_SECONDS = 300  # kopf reports no deletion that happened while its watch was broken
_LONGEST_RETRY = 10
_LONGEST_REFUSAL_RETRY = 30


class Reconciler:
    def __init__(self, body: Json, api: Kube, gate: Gate, settings: Settings, tunnelled: bool) -> None:
        metadata, api = body["metadata"], api.through(gate.turn)
        self.name = f"{metadata['namespace']}/{metadata['name']}"
        self.job: ElasticJob | None = None  # as of the latest pass
        self._body, self._api, self._gate = body, api, gate
        self._uid, self._name, self._namespace = metadata["uid"], metadata["name"], metadata["namespace"]
        self._path = kube.path(PLURAL, self._namespace, self._name)
        self._gone = False
        self._agent_image = settings.agent.image

        self._woken = asyncio.Event()
        self._pace, self._cost = AsyncLimiter(*_PASSES), 1
        self._began_at: float | None = None  # of the pass that is under way
        self._caches = {"pods": Cache(trim_pod), "services": Cache()}
        self._relist_at, self._distrusted = 0.0, False
        self._observer = PodObserver()
        self._warnings = inquiries.CreationWarnings(api, self._namespace)
        self._link = Link(api, gate, tunnelled, self._woken.set)
        self._actor = Actor(api, settings, self._caches, self._link)
        self._refusal: Problem | None = None
        self._refusal_pause = self._create_again_at = 0.0

    @property
    def stuck(self) -> bool:
        began_at = self._began_at
        return began_at is not None and time.monotonic() - max(began_at, self._gate.last_used) > STUCK_SECONDS

    def job_changed(self, body: Json) -> None:
        if version(body) > version(self._body):
            self._body = body
            self._woken.set()

    def child_changed(self, plural: str, body: Json, deleted: bool) -> None:
        if deleted:
            self._caches[plural].remove(body["metadata"]["uid"])
            self._create_again_at = 0.0  # it may have freed some quota
        else:
            self._caches[plural].put(body)
        self._woken.set()

    def distrust_caches(self) -> None:
        """A watch has missed events, and only a listing shows what was deleted meanwhile."""
        self._relist_at, self._distrusted = 0.0, True
        self._woken.set()

    async def run(self) -> None:
        """Returns when the job is gone. Owner references clear up after it."""
        retry = 0.0
        try:
            while not self._gone and not self._body["metadata"].get("deletionTimestamp"):
                await self._pace.acquire(self._cost)
                self._woken.clear()
                try:
                    with self._timed():
                        pause = await self._reconcile()
                except Exception as error:
                    retry = min(max(2 * retry, 0.25), _LONGEST_RETRY)
                    expected = isinstance(error, ApiError)
                    log.warning("%s: will retry: %s", self.name, error, exc_info=not expected, extra={"job": self.name})
                    await asyncio.sleep(retry)
                    continue
                retry = 0.0
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._woken.wait()
        finally:
            self._link.close()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._began_at = time.monotonic()
        try:
            with DURATIONS.time(), ERRORS.count_exceptions():
                yield
        finally:
            self._began_at = None

    async def _reconcile(self) -> float:
        """One pass. Returns the longest that the next may wait."""
        job = self._parse()
        self._gate.urgent = bool(job.status.round) and job.status.completion_time is None and not job.spec.suspend
        # A job has no children before its first status, and each listing costs the API server the whole namespace.
        is_new = job.status.observed_generation is None
        if time.monotonic() >= self._relist_at and not is_new:
            await self._relist()
            if self._gone:
                return 0
        body, job = self._body, self._parse()
        snapshot = await self._observe(job)
        decision = decide(snapshot, datetime.now(UTC))
        if decision.logs_wanted:
            logs = await inquiries.logs(self._api, job, decision.logs_wanted)
            decision = decide(replace(snapshot, logs=logs), datetime.now(UTC))
        wake_at = time.monotonic() + (decision.wake_in or _RELIST_SECONDS)

        changed = decision.status != job.status
        self._cost = _WRITE_COST if changed else 1
        if changed and not await self._write_status(body, decision.status):
            return 0
        if is_new:
            self._trust_caches()
        job = job.model_copy(update={"status": decision.status})
        await asyncio.gather(self._act(job, decision.actions), self._actor.announce(job, decision.events))

        deadlines = [wake_at, self._relist_at, *([self._create_again_at] if self._refusal else [])]
        if self._warnings.waiting:
            deadlines.append(time.monotonic() + inquiries.STUCK_SECONDS)
        return min(deadlines) - time.monotonic()

    def _parse(self) -> ElasticJob:
        if self.job is None or self.job.metadata.resource_version != self._body["metadata"]["resourceVersion"]:
            self.job = ElasticJob.model_validate(self._body)
        return self.job

    async def _observe(self, job: ElasticJob) -> Snapshot:
        clock = time.monotonic()
        pods = self._observer.observe(self._caches["pods"], datetime.now(UTC), clock)
        pods = await self._warnings.add_to(pods, clock)
        return Snapshot(
            job,
            pods,
            service_address=next((service["spec"]["clusterIP"] for service in self._caches["services"]), None),
            agent_image=self._agent_image,
            rendezvous=await self._link.view(job, pods),
            refusal=self._refusal,
        )

    async def _write_status(self, body: Json, status: Status) -> bool:
        """False if the job has changed since it was read, which voids the decision."""
        try:
            self.job_changed(await self._api.send("PUT", f"{self._path}/status", body | {"status": status.to_json()}))
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            await self._reread_job()
            return False
        return True

    async def _act(self, job: ElasticJob, actions: tuple[Action, ...]) -> None:
        others = [action for action in actions if not isinstance(action, CREATIONS)]
        if len(others) < len(actions) and time.monotonic() < self._create_again_at:
            await self._actor.act(job, others)
            return
        before = self._refusal
        try:
            await self._actor.act(job, actions)
            self._refusal, self._refusal_pause = None, 0.0
        except RefusedError as error:
            self._refusal = Problem("CreateRefused", str(error))
            self._refusal_pause = min(max(2 * self._refusal_pause, 1), _LONGEST_REFUSAL_RETRY)
            self._create_again_at = time.monotonic() + self._refusal_pause
        if self._refusal != before:
            self._woken.set()

    async def _reread_job(self) -> None:
        body = await self._api.get(self._path)
        if body and body["metadata"]["uid"] == self._uid:
            self.job_changed(body)
        else:
            self._gone = True

    async def _relist(self) -> None:
        """Also on taking a job over, so that no pod is missed while the watches are still starting."""
        self._distrusted = False
        await self._reread_job()
        selector = {"labelSelector": f"{JOB_NAME_LABEL}={self._name}"}
        for plural, cache in self._caches.items():
            found = await self._api.send("GET", kube.path(plural, self._namespace), query=selector)
            cache.replace((item for item in found["items"] if owner_uid(item) == self._uid), version(found))
        self._trust_caches()

    def _trust_caches(self) -> None:
        if not self._distrusted:  # anew, while the request was under way
            self._relist_at = time.monotonic() + _RELIST_SECONDS * random.uniform(0.8, 1.2)
