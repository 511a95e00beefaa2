"""Caches one job and its children."""

import json
import math
import random
import time
from collections.abc import Callable

from elasticjob.api.job import JOB_NAME_LABEL, PLURAL, ElasticJob
from elasticjob.api.model import Json
from elasticjob.api.status import UNSEEN, Status
from elasticjob.controller.children.facts import ClusterFacts
from elasticjob.controller.children.observe import trim_child, trim_pod
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.kube import client
from elasticjob.controller.kube.cache import Cache, version
from elasticjob.controller.kube.client import ApiError, Kube
from elasticjob.controller.objects.common import owner_uid
from elasticjob.controller.settings import Settings

_KEPT = "provreq.kueue.x-k8s.io/"  # the annotations that go to the job's Workloads
_RELIST_SECONDS = 300  # kopf reports no deletion that happened while its watch was broken
_RELISTS_A_SECOND = 2  # for all jobs together, as each listing makes the API server scan the job's whole namespace


def watched_children(settings: Settings) -> tuple[str, ...]:
    """Returns the kinds of child that are watched. Secrets are not, because that needs the right to read them all."""
    return ("pods", "services", "endpointslices", *(["networkpolicies"] if settings.operator_peer else []))


class StoredJob:
    """One version of a job as the API server has it. It is kept as text, which takes a tenth of the memory."""

    __slots__ = ("has_status", "is_deleting", "name", "namespace", "text", "uid", "version")

    def __init__(self, body: Json) -> None:
        # The rest is large and nothing reads it. A write of the status does not change the metadata.
        metadata = {key: value for key, value in body["metadata"].items() if key != "managedFields"}
        if read := {key: text for key, text in metadata.pop("annotations", {}).items() if key.startswith(_KEPT)}:
            metadata["annotations"] = read
        self.text, self.version = json.dumps(body | {"metadata": metadata}), version(body)
        self.uid, self.name, self.namespace = (str(metadata[key]) for key in ("uid", "name", "namespace"))
        self.has_status = body.get("status", UNSEEN) != UNSEEN
        self.is_deleting = "deletionTimestamp" in metadata


class JobCache:
    """One job and its children as the API server has them.

    The watches keep it current. A broken watch can miss a deletion, so everything is also listed again periodically.
    """

    def __init__(
        self, stored: StoredJob, api: Kube, settings: Settings, facts: ClusterFacts, on_change: Callable[[str], None]
    ) -> None:
        self.stored = stored
        self._watched = watched_children(settings)
        self.caches = {kind: Cache(trim_pod if kind == "pods" else trim_child) for kind in (*self._watched, "secrets")}
        self._listed_at = -math.inf  # so that no pod is missed while the watches are still starting
        self._jitter = random.uniform(0.8, 1.2)
        self._api, self._facts, self._on_change = api, facts, on_change
        self._uid, self._name, self._namespace = stored.uid, stored.name, stored.namespace
        self._path = client.path(PLURAL, self._namespace, self._name)
        self._parsed: ElasticJob | None = None
        self._deleted = self._listing_required = False

    @property
    def job(self) -> ElasticJob:
        self._parsed = self._parsed or ElasticJob.model_validate_json(self.stored.text)
        return self._parsed

    @property
    def relist_at(self) -> float:
        """The time of the next listing. It moves later as jobs are added, so that older jobs don't add to a burst."""
        period = max(_RELIST_SECONDS, self._facts.jobs / _RELISTS_A_SECOND)
        return max(0.0, self._listed_at + period * self._jitter)

    @property
    def gone(self) -> bool:
        return self._deleted or self.stored.is_deleting

    def job_changed(self, body: Json) -> None:
        if version(body) > self.stored.version:
            self.stored, self._parsed = StoredJob(body), None
            self._on_change("the job changed")

    def child_changed(self, plural: str, body: Json, deleted: bool) -> None:
        if deleted:
            self.caches[plural].remove(body["metadata"]["uid"])
        else:
            self.caches[plural].put(body)
        self._on_change(f"{plural}/{body['metadata']['name']} {'is gone' if deleted else 'changed'}")

    def require_listing(self) -> None:
        """Makes the next pass list everything. After a watch has missed events, only a listing shows deletions."""
        self._listed_at, self._listing_required = -math.inf, True
        self._on_change("a watch has missed events")

    async def refresh(self) -> None:
        """Lists the job and its children, if that is due."""
        # A job has no children before its first status, and each listing costs the API server the whole namespace.
        if time.monotonic() < self.relist_at or not self.stored.has_status:
            return
        self._listing_required = False
        await self._reread_job()
        selector = {"labelSelector": f"{JOB_NAME_LABEL}={self._name}"}
        for plural in self._watched:
            found = await self._api.send("GET", client.path(plural, self._namespace), query=selector)
            own = (item for item in found["items"] if owner_uid(item) == self._uid)
            self.caches[plural].replace(own, version(found))
        is_first = self._listed_at == -math.inf  # an earlier operator may have deleted all but the Secret
        if self.job.status.rendezvous or self.caches["services"] or (is_first and self.job.status.rendezvous_count):
            await self._reread_secret()
        self._note_listing()

    async def scale(self, generation: int, replicas: int) -> None:
        """Sets the job's `replicas`, unless its spec has been edited since that generation."""
        if self.job.metadata.generation == generation:
            patch = {"metadata": {"resourceVersion": str(self.stored.version)}, "spec": {"replicas": replicas}}
            await self._api.send("PATCH", f"{self._path}/scale", patch)
            await self._reread_job()

    async def write_status(self, stored: StoredJob, status: Status) -> bool:
        """Writes the status. Returns False if the job has changed since `stored`, which voids the decision."""
        body = json.loads(stored.text) | {"status": status.to_json()}
        try:
            self.job_changed(await self._api.send("PUT", f"{self._path}/status", body))
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            await self._reread_job()
            return False
        if not stored.has_status:
            self._note_listing()
        return True

    async def _reread_job(self) -> None:
        body = await self._api.get(self._path)
        if body and body["metadata"]["uid"] == self._uid:
            self.job_changed(body)
        else:
            self._deleted = True

    async def _reread_secret(self) -> None:
        cache = self.caches["secrets"]
        known = {body["metadata"]["uid"] for body in cache}  # before the request, since one may be created meanwhile
        body = await self._api.get(client.path("secrets", self._namespace, etcd.name(self.job)))
        if body and owner_uid(body) == self._uid:
            cache.put(body)
            known.discard(body["metadata"]["uid"])
        for uid in known:
            cache.remove(uid)

    def _note_listing(self) -> None:
        if not self._listing_required:  # it may have been required again while the request was in flight
            self._listed_at = time.monotonic()
