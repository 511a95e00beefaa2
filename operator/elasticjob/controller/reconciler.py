"""One job's loop: observe, decide, write the status, act. Each job has its own, so none can hold up another."""

import asyncio
import logging
import random
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from elasticjob.api.job import JOB_NAME_LABEL, PLURAL, ElasticJob
from elasticjob.api.model import Json
from elasticjob.api.status import Status
from elasticjob.controller import inquiries, kube
from elasticjob.controller.act import CREATIONS, Actor, RefusedError
from elasticjob.controller.cache import Cache, version
from elasticjob.controller.children.common import owner_uid
from elasticjob.controller.decide import decide
from elasticjob.controller.decision import Action
from elasticjob.controller.kube import ApiError, Kube
from elasticjob.controller.link import Link
from elasticjob.controller.observe import PodObserver
from elasticjob.controller.settings import Settings
from elasticjob.controller.snapshot import Problem, Snapshot

log = logging.getLogger(__name__)

WATCHED_CHILDREN = ("pods", "services")
_RELIST_SECONDS = 300  # kopf reports no deletion that happened while its watch was broken
_LONGEST_RETRY = 10
_LONGEST_REFUSAL_RETRY = 30


class Reconciler:
    def __init__(self, body: Json, api: Kube, settings: Settings, tunnelled: bool) -> None:
        metadata = body["metadata"]
        self._body, self._api = body, api
        self._uid, self._name, self._namespace = metadata["uid"], metadata["name"], metadata["namespace"]
        self._path = kube.path(PLURAL, self._namespace, self._name)
        self._job: ElasticJob | None = None  # parsed from the body when first needed
        self._gone = False
        self._agent_image = settings.agent.image

        self._woken = asyncio.Event()
        self._caches = {plural: Cache() for plural in WATCHED_CHILDREN}
        self._relist_at = 0.0
        self._observer = PodObserver()
        self._warnings = inquiries.CreationWarnings(api, self._namespace)
        self._link = Link(api, tunnelled, self._woken.set)
        self._actor = Actor(api, settings, self._caches, self._link)
        self._refusal: Problem | None = None
        self._refusal_pause = self._create_again_at = 0.0

    def job_changed(self, body: Json) -> None:
        if version(body) > version(self._body):
            self._body, self._job = body, None
            self._woken.set()

    def child_changed(self, plural: str, body: Json, deleted: bool) -> None:
        if deleted:
            self._caches[plural].remove(body["metadata"]["uid"])
            self._create_again_at = 0.0  # it may have freed some quota
        else:
            self._caches[plural].put(body)
        self._woken.set()

    async def run(self) -> None:
        """Returns when the job is gone. Owner references clear up after it."""
        retry = 0.0
        try:
            while not self._gone and not self._body["metadata"].get("deletionTimestamp"):
                self._woken.clear()
                try:
                    pause = await self._reconcile()
                except Exception as error:
                    retry = min(max(2 * retry, 0.25), _LONGEST_RETRY)
                    expected = isinstance(error, ApiError)
                    log.warning("%s/%s: will retry: %s", self._namespace, self._name, error, exc_info=not expected)
                    await asyncio.sleep(retry)
                    continue
                retry = 0.0
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._woken.wait()
        finally:
            self._link.close()

    async def _reconcile(self) -> float:
        """One pass. Returns the longest that the next may wait."""
        if time.monotonic() >= self._relist_at:
            await self._relist()
            if self._gone:
                return 0
        body = self._body
        job = self._job = self._job or ElasticJob.model_validate(body)
        snapshot = await self._observe(job)
        decision = decide(snapshot, datetime.now(UTC))
        if decision.logs_wanted:
            logs = await inquiries.logs(self._api, job, decision.logs_wanted)
            decision = decide(replace(snapshot, logs=logs), datetime.now(UTC))

        if decision.status != job.status and not await self._write_status(body, decision.status):
            return 0
        job = job.model_copy(update={"status": decision.status})
        await asyncio.gather(self._act(job, decision.actions), self._actor.announce(job, decision.events))

        deadlines = [self._relist_at, *([self._create_again_at] if self._refusal else [])]
        pauses = [deadline - time.monotonic() for deadline in deadlines]
        if self._warnings.waiting:
            pauses.append(inquiries.STUCK_SECONDS)
        return min(*pauses, decision.wake_in or _RELIST_SECONDS)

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
        """Also before the first pass, so that no pod is missed while the watches are still starting."""
        await self._reread_job()
        for plural, cache in self._caches.items():
            selector = {"labelSelector": f"{JOB_NAME_LABEL}={self._name}"}
            found = await self._api.send("GET", kube.path(plural, self._namespace), query=selector)
            cache.replace((item for item in found["items"] if owner_uid(item) == self._uid), version(found))
        self._relist_at = time.monotonic() + _RELIST_SECONDS * random.uniform(0.8, 1.2)
