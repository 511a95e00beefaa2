"""Reads one job's Workloads and PodGroup for the rules."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from elasticjob.api.job import QUEUE_LABEL, ElasticJob
from elasticjob.api.model import Json
from elasticjob.api.spec import GangScheduler
from elasticjob.api.terms import Reason
from elasticjob.controller.children.facts import ClusterFacts
from elasticjob.controller.gangs import pod_group
from elasticjob.controller.kube import client
from elasticjob.controller.kube.cache import Cache
from elasticjob.controller.kube.client import Kube
from elasticjob.controller.objects.optional_children import OptionalChildren, Resource
from elasticjob.controller.planning.children import Kind
from elasticjob.controller.planning.snapshot import PodGroup, Problem, Workload
from elasticjob.controller.queueing.kueue import requests, status, workload
from elasticjob.controller.settings import Settings

_WORKLOADS = Resource(workload.API_VERSION, "workloads", status.trim)
_Facts = TypeVar("_Facts")


class SchedulingWatches:
    """Watches one job's Workloads and PodGroup.

    A job that uses neither Kueue nor a gang scheduler causes no request for either.
    """

    def __init__(self, api: Kube, settings: Settings, facts: ClusterFacts, wake: Callable[[str], None]) -> None:
        self._api, self._settings, self._facts, self._wake = api, settings, facts, wake
        self._watched: dict[Resource, tuple[OptionalChildren, Cache]] = {}
        self._uid = ""

    def workloads(self, job: ElasticJob) -> Mapping[str, Workload] | Problem | None:
        if QUEUE_LABEL in job.metadata.labels or job.status.times_queued:
            return self._read(job, _WORKLOADS, status.read, Reason.QUEUE_UNAVAILABLE)
        return None

    def pod_groups(self, job: ElasticJob) -> Mapping[str, PodGroup] | Problem | None:
        if job.status.pod_group:
            return self._read(job, _pod_groups(job), _read_pod_group, Reason.POD_GROUP_UNAVAILABLE)
        return None

    async def placed(self, job: ElasticJob, pods: list[Json]) -> list[Json]:
        """Returns the pods to create, with the placement that Kueue has assigned if the job is in a queue."""
        return await requests.placed(self._api, job, self._cache(job, _WORKLOADS), pods) if job.status.queue else pods

    def collection(self, job: ElasticJob, kind: Kind) -> tuple[Cache, str]:
        """Returns the cache of the job's Workloads or PodGroups, and their path in the API."""
        resource = _WORKLOADS if kind is Kind.WORKLOAD else _pod_groups(job)
        return self._cache(job, resource), client.path(kind, job.metadata.namespace, "", resource.api_version)

    def close(self) -> None:
        for children, _ in self._watched.values():
            children.unsubscribe(self._uid)

    def _cache(self, job: ElasticJob, kind: Resource) -> Cache:
        if kind not in self._watched:
            children, self._uid = self._facts.children(kind, job.metadata.namespace), job.metadata.uid
            self._watched[kind] = children, children.subscribe(self._uid, self._wake)
        return self._watched[kind][1]

    def _read(
        self, job: ElasticJob, kind: Resource, read: Callable[[Json], _Facts], reason: Reason
    ) -> Mapping[str, _Facts] | Problem | None:
        cache, children = self._cache(job, kind), self._watched[kind][0]
        if (error := children.refusal) and error.status == 404:
            return Problem(reason, f"The cluster has no {kind.plural} in {kind.api_version}.")
        if error:
            return Problem(reason, f"The operator may not watch {kind.plural} in {kind.api_version}: {error}")
        return {body["metadata"]["name"]: read(body) for body in cache} if children.is_listed else None


def _pod_groups(job: ElasticJob) -> Resource:
    return Resource(pod_group.API_VERSIONS[GangScheduler(job.status.pod_group or "")], "podgroups")


def _read_pod_group(body: Json) -> PodGroup:
    revision = body["metadata"].get("annotations", {}).get(pod_group.REVISION, "")
    return PodGroup(body["spec"].get("minMember", 0), revision)
