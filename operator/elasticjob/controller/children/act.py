"""Carries out a decision's actions."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby

from elasticjob.api.job import PLURAL, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.children import network, worker
from elasticjob.controller.children.facts import ClusterFacts
from elasticjob.controller.children.job_cache import JobCache
from elasticjob.controller.children.observe import HALT_DEADLINE, read_pod
from elasticjob.controller.children.scheduling import Scheduling
from elasticjob.controller.etcd import certificates
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.failures import markers
from elasticjob.controller.job_log import JobLog
from elasticjob.controller.kube import client
from elasticjob.controller.kube.client import Kube
from elasticjob.controller.launchers.etcd_link import EtcdLink
from elasticjob.controller.objects import common, owned
from elasticjob.controller.planning import decision
from elasticjob.controller.planning.decision import Action, Edit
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
        scheduling: Scheduling,
        log: JobLog,
    ) -> None:
        self._log, self._facts, self._scheduling = log, facts, scheduling
        self._api, self._settings, self._link = api, settings, link
        self._job_cache, self._caches = cache, cache.caches

    async def act(self, job: ElasticJob, actions: Sequence[Action]) -> None:
        """Carries out the actions in order, and adjacent ones of one type concurrently. A failure stops no other."""
        failures: list[BaseException] = []
        for _, batch in groupby(actions, key=type):
            failures += await _failures_of(self._carry_out(job, action) for action in batch)
        if failures:
            raise failures[-1]

    async def _carry_out(self, job: ElasticJob, action: Action) -> None:
        namespace = job.metadata.namespace
        match action:
            case decision.CreateRendezvous():
                assert job.status.rendezvous is not None
                await self._ensure_secret(job)
                await self._ensure_network_policy(job)
                if not self._caches["services"]:
                    await self._create(job, "services", etcd.service(job))
                name, names_a_user = job.status.rendezvous.pod_name, self._facts.etcd_needs_a_user
                await self._create_pods(job, [etcd.pod(job, name, self._settings.etcd, names_a_user)])
            case decision.CreateService():
                await self._create(job, "services", etcd.service(job))
            case decision.CreateSecret():
                await self._ensure_secret(job)
            case decision.CreateNetworkPolicy():
                await self._ensure_network_policy(job)
            case decision.RouteService(address=address):
                wanted = etcd.endpoint_slice(job, address)
                found = await self._create(job, "endpointslices", wanted)
                if found["endpoints"] != wanted["endpoints"]:
                    where = client.path("endpointslices", namespace, etcd.name(job))
                    routed = await self._api.send("PUT", where, found | {"endpoints": wanted["endpoints"]})
                    self._caches["endpointslices"].put(routed)
            case decision.CreateWorkers(names=names, etcd_address=address):
                await self._ensure_secret(job)
                await self._create_pods(job, [worker.pod(job, name, address, self._settings.agent) for name in names])
            case decision.CreateMarker(name=name, node=node):
                await self._create(job, "pods", markers.pod(job, name, node, self._settings.agent))
            case decision.RemoveRendezvous():
                # The Service goes last, because it is what shows that there is something to remove.
                for plural in ("secrets", "endpointslices", "services"):
                    child = await self._api.get(client.path(plural, namespace, etcd.name(job)))
                    if child and common.owner_uid(child) == job.metadata.uid:
                        await self._delete(plural, child["metadata"])
            case decision.DeletePod(pod=pod, at_once=at_once):
                await self._delete("pods", {"namespace": namespace, "name": pod.name, "uid": pod.uid}, at_once)
            case decision.HaltPod(pod=pod):
                patch = {"metadata": {"uid": pod.uid}, "spec": {"activeDeadlineSeconds": HALT_DEADLINE}}
                self._caches["pods"].put(await self._api.send("PATCH", client.path("pods", namespace, pod.name), patch))
            case decision.DeleteJob():
                await self._api.delete(client.path(PLURAL, namespace, job.metadata.name), job.metadata.uid)
            case Edit() | Round() | decision.Announce():
                await self._link.apply(action)
            case _:
                await self._scheduling.carry_out(job, action)
        self._log.debug("did %s", decision.describe(action))

    async def _ensure_network_policy(self, job: ElasticJob) -> None:
        peer = self._settings.operator_peer
        if not peer or network.is_current(job, peer, self._caches["networkpolicies"]):
            return
        found = await self._create(job, "networkpolicies", wanted := network.policy(job, peer))
        if not network.is_current(job, peer, [found]):
            where = client.path("networkpolicies", job.metadata.namespace, wanted["metadata"]["name"])
            self._caches["networkpolicies"].put(await self._api.send("PATCH", where, wanted))

    async def _ensure_secret(self, job: ElasticJob) -> None:
        found = await self._api.get(client.path("secrets", job.metadata.namespace, etcd.name(job)))
        if found:
            owned.require(job, found)
        else:
            await self._create_secret(job)
        self._job_cache.lacks_secret = False

    async def _create_secret(self, job: ElasticJob) -> None:
        # Somebody may have deleted the Secret. Running pods trust only its certificates, so reuse them if known.
        if (files := self._link.certificates) is None:
            now = datetime.now(UTC)
            files = certificates.issue(etcd.host(job), now)
            for pod in list(self._caches["pods"]):
                if read_pod(pod, now).active:
                    await self._delete("pods", pod["metadata"])
        await self._create(job, "secrets", etcd.secret(job, files))

    async def _create_pods(self, job: ElasticJob, pods: list[Json]) -> None:
        """Creates one pod and then the rest together, because if the first is refused the others would be too."""
        pods = await self._scheduling.placed(job, pods)
        for batch in (pods[:1], pods[1:]):
            if failures := await _failures_of(self._create(job, "pods", pod) for pod in batch):
                raise failures[0]

    async def _create(self, job: ElasticJob, plural: str, body: Json) -> Json:
        created = await owned.create(self._api, job, client.path(plural, job.metadata.namespace), body)
        if plural in self._caches:
            self._caches[plural].put(created)
        return created

    async def _delete(self, plural: str, metadata: Json, at_once: bool = False) -> None:
        where = client.path(plural, metadata["namespace"], metadata["name"])
        answer = await self._api.delete(where, metadata["uid"], grace_seconds=1 if at_once else None)
        if plural not in self._caches:
            return
        if answer and answer.get("metadata", {}).get("deletionGracePeriodSeconds"):
            self._caches[plural].put(answer)
        else:
            self._caches[plural].remove(metadata["uid"])


async def _failures_of(calls: Iterable[Awaitable[object]]) -> list[BaseException]:
    results = await asyncio.gather(*calls, return_exceptions=True)
    return [result for result in results if isinstance(result, BaseException)]
