"""Carries out a decision's actions."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import cast

from elasticjob.api.job import GROUP, MARKER, PLURAL, RENDEZVOUS, WORKER, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.children import network, worker
from elasticjob.controller.children.facts import ClusterFacts
from elasticjob.controller.children.job_cache import JobCache
from elasticjob.controller.children.observe import HALT_DEADLINE, read_pod
from elasticjob.controller.children.scheduling import SchedulingWatches
from elasticjob.controller.etcd import certificates
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.failures import markers
from elasticjob.controller.gangs import pod_group
from elasticjob.controller.job_log import JobLog
from elasticjob.controller.kube import client
from elasticjob.controller.kube.cache import Cache
from elasticjob.controller.kube.client import ApiError, Kube, RefusedError
from elasticjob.controller.launchers.etcd_link import EtcdLink
from elasticjob.controller.objects import owned
from elasticjob.controller.planning.children import Child, Kind
from elasticjob.controller.planning.decision import (
    Action,
    Announce,
    Create,
    Delete,
    DeleteJob,
    Edit,
    Scale,
    Update,
    describe,
)
from elasticjob.controller.planning.snapshot import WorkloadReport
from elasticjob.controller.queueing.kueue import requests
from elasticjob.controller.settings import Settings
from elasticjob.protocol.records import Round


class Actor:
    """Makes one job's API requests.

    What it writes goes straight into the caches, so that the next pass does not repeat it.
    """

    def __init__(
        self,
        api: Kube,
        settings: Settings,
        facts: ClusterFacts,
        cache: JobCache,
        link: EtcdLink,
        scheduling: SchedulingWatches,
        log: JobLog,
    ) -> None:
        self._log, self._facts, self._scheduling = log, facts, scheduling
        self._api, self._settings, self._link = api, settings, link
        self._caches, self._scale = cache.caches, cache.scale

    async def act(self, job: ElasticJob, actions: Sequence[Action]) -> None:
        """Carries out the actions in order, and adjacent ones of one kind concurrently. A failure stops no other."""
        failures: list[BaseException] = []
        for _, batch in groupby(actions, key=_kind_of):
            alike = list(batch)
            missing = [action.child for action in alike if isinstance(action, Create)]
            calls = [self._create_all(job, missing)] if missing else [self._carry_out(job, action) for action in alike]
            failures += await _failures_of(calls)
        if failures:
            raise failures[-1]

    async def _carry_out(self, job: ElasticJob, action: Action) -> None:
        match action:
            case Update(child):
                await self._update(job, child)
            case Delete(child, at_once):
                await self._delete(job, child.kind, child.name, at_once)
            case DeleteJob():
                await self._api.delete(client.path(PLURAL, job.metadata.namespace, job.metadata.name), job.metadata.uid)
            case Scale(replicas):
                await self._scale(job.metadata.generation, replicas)
                await self._touch_a_worker(job, replicas)
            case Edit() | Round() | Announce():
                await self._link.apply(action)
        self._log.debug("did %s", describe(action))

    async def _touch_a_worker(self, job: ElasticJob, replicas: int) -> None:
        """Annotates one worker's pod, because Kubernetes counts a budget again only when one of its pods changes."""
        cache, where = self._collection(job, Kind.POD)
        if name := next((own.name for own in job.status.workers if cache.named(own.name)), None):
            patch = {"metadata": {"annotations": {f"{GROUP}/replicas": str(replicas)}}}
            cache.put(await self._api.send("PATCH", client.path_in(where, name), patch))

    async def _create_all(self, job: ElasticJob, children: list[Child]) -> None:
        """Creates one child and then the rest together, because if the first is refused the others would be too."""
        kind, role = children[0].kind, children[0].role
        if kind is Kind.SECRET or role in (RENDEZVOUS, WORKER):  # no watch shows that somebody has deleted it
            await self._ensure_secret(job)
        if role == RENDEZVOUS and not self._caches.get(Kind.NETWORK_POLICY, True):
            await self._create(job, Kind.NETWORK_POLICY, await self._manifest(job, Child(Kind.NETWORK_POLICY, "")))
        bodies = [await self._manifest(job, child) for child in children if kind is not Kind.SECRET]
        if role in (RENDEZVOUS, WORKER):
            bodies = await self._scheduling.placed(job, bodies)
        for batch in (bodies[:1], bodies[1:]):
            if failures := await _failures_of(self._create(job, kind, body) for body in batch):
                raise failures[0]

    async def _manifest(self, job: ElasticJob, child: Child) -> Json:
        settings = self._settings
        match child.kind:
            case Kind.WORKLOAD:
                return await requests.new_workload(self._api, job, child.name, settings)
            case Kind.POD_GROUP:
                return pod_group.group(job, cast(int, child.state))
            case Kind.NETWORK_POLICY:
                return network.policy(job, settings.operator_peer or {})
            case Kind.SERVICE:
                return etcd.service(job)
            case Kind.ENDPOINT_SLICE:
                return etcd.endpoint_slice(job, str(child.state))
        if child.role == RENDEZVOUS:
            return etcd.pod(job, child.name, settings.etcd, self._facts.etcd_needs_a_user)
        if child.role == MARKER:
            return markers.pod(job, child.name, child.node, settings.agent)
        avoided = self._facts.machines.to_avoid(datetime.now(UTC))
        return worker.pod(job, child.name, child.etcd_address, settings.agent, avoided)

    async def _ensure_secret(self, job: ElasticJob) -> None:
        if found := await self._api.get(client.path(Kind.SECRET, job.metadata.namespace, etcd.name(job))):
            self._caches[Kind.SECRET].put(owned.require(job, found))
            return
        # Somebody may have deleted the Secret. Running pods trust only its certificates, so reuse them if known.
        if (files := self._link.certificates) is None:
            now = datetime.now(UTC)
            files = certificates.issue(etcd.host(job), now)
            for pod in [read_pod(body, now) for body in self._caches[Kind.POD]]:
                if pod.active:
                    await self._delete(job, Kind.POD, pod.name)
        await self._create(job, Kind.SECRET, etcd.secret(job, files))

    async def _create(self, job: ElasticJob, kind: Kind, body: Json) -> None:
        cache, where = self._collection(job, kind)
        cache.put(await owned.create(self._api, job, where, body))
        self._log.debug("did %s", describe(Create(Child(kind, body["metadata"]["name"]))))

    async def _update(self, job: ElasticJob, child: Child) -> None:
        cache, where = self._collection(job, child.kind)
        if isinstance(child.state, WorkloadReport):
            await requests.update(self._api, job, cache, child.name, child.state)
        elif known := cache.named(child.name):
            halt = {"metadata": {"uid": known["metadata"]["uid"]}, "spec": {"activeDeadlineSeconds": HALT_DEADLINE}}
            patch = halt if child.kind is Kind.POD else await self._manifest(job, child)
            try:
                cache.put(await self._api.send("PATCH", client.path_in(where, child.name), patch))
            except ApiError as error:
                raise error if child.kind is Kind.POD else RefusedError.or_transient(error) from None

    async def _delete(self, job: ElasticJob, kind: Kind, name: str, at_once: bool = False) -> None:
        cache, where = self._collection(job, kind)
        if known := cache.named(name):
            uid = known["metadata"]["uid"]
            answer = await self._api.delete(client.path_in(where, name), uid, grace_seconds=1 if at_once else None)
            if answer and answer.get("metadata", {}).get("deletionGracePeriodSeconds"):
                cache.put(answer)
            else:
                cache.remove(uid)

    def _collection(self, job: ElasticJob, kind: Kind) -> tuple[Cache, str]:
        """Returns the cache of the job's children of that kind, and their path in the API."""
        if kind in self._caches:
            return self._caches[kind], client.path(kind, job.metadata.namespace)
        return self._scheduling.collection(job, kind)


def _kind_of(action: Action) -> object:
    return (action.child.kind, action.child.role) if isinstance(action, Create) else type(action)


async def _failures_of(calls: Iterable[Awaitable[object]]) -> list[BaseException]:
    results = await asyncio.gather(*calls, return_exceptions=True)
    return [result for result in results if isinstance(result, BaseException)]
