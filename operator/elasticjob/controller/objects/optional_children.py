"""Watches the child objects whose CRDs a cluster may lack: Workloads and PodGroups."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from elasticjob.api.job import ROLE_LABEL
from elasticjob.api.model import Json
from elasticjob.controller.kube import client, optional_watch
from elasticjob.controller.kube.cache import Cache
from elasticjob.controller.kube.client import ApiError, Kube
from elasticjob.controller.objects.common import owner_uid


class Resource(NamedTuple):
    """A kind of child object. `trim` reduces each object to what is cached."""

    api_version: str
    plural: str
    trim: Callable[[Json], Json] = dict


class OptionalChildren:
    """Caches one kind's objects in one namespace, by job. It watches them only while some job there needs them."""

    def __init__(self, api: Kube, kind: Resource, namespace: str, retry_seconds: float) -> None:
        self.is_listed = False
        self.refusal: ApiError | None = None
        self._api, self._kind, self._retry_seconds = api, kind, retry_seconds
        self._path = client.path(kind.plural, namespace, version=kind.api_version)
        self._caches: defaultdict[str | None, Cache] = defaultdict(lambda: Cache(kind.trim))
        self._wakers: dict[str | None, Callable[[str], None]] = {}
        self._task: asyncio.Task[None] | None = None

    def subscribe(self, uid: str, wake: Callable[[str], None]) -> Cache:
        """Returns the cache of the objects of the job with that UID, and calls `wake` whenever they change."""
        self._wakers[uid] = wake
        self._task = self._task or asyncio.create_task(
            optional_watch.follow(self._api, self._path, {"labelSelector": ROLE_LABEL}, dict, self, self._retry_seconds)
        )
        return self._caches[uid]

    def unsubscribe(self, uid: str) -> None:
        del self._wakers[uid]
        if not self._caches[uid]:
            del self._caches[uid]
        if self._task and not self._wakers:
            self._task.cancel()
            self._task, self.is_listed, self.refusal = None, False, None
            self._caches.clear()

    def listed(self, bodies: list[Json], listed_version: int) -> None:
        by_owner = defaultdict(list)
        for body in bodies:
            by_owner[owner_uid(body)].append(body)
        for uid in {*self._caches, *by_owner}:
            self._caches[uid].replace(by_owner[uid], listed_version)
        self.is_listed, self.refusal = True, None
        self._wake_all()

    def changed(self, body: Json, is_deleted: bool) -> None:
        cache = self._caches[uid := owner_uid(body)]
        if is_deleted:
            cache.remove(body["metadata"]["uid"])
        else:
            cache.put(body)
        if wake := self._wakers.get(uid):
            wake(f"{self._kind.plural}/{body['metadata']['name']} {'is gone' if is_deleted else 'changed'}")
        elif not cache:
            del self._caches[uid]

    def refused(self, error: ApiError) -> None:
        before, self.refusal = self.refusal, error
        if str(before) != str(error):
            self._wake_all()

    def _wake_all(self) -> None:
        for wake in self._wakers.values():
            wake(f"{self._kind.plural} were listed, or can't be")
