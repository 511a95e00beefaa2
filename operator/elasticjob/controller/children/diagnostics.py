"""Fetches the logs and Events that no watch delivers. That is done only when a job is in trouble."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from elasticjob.api.job import ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.kube import client
from elasticjob.controller.kube.client import ApiError, Kube
from elasticjob.controller.planning.snapshot import Phase, Pod, Problem

STUCK_SECONDS = 4
_CREATION_FAILURES = {
    "FailedMount",
    "FailedAttachVolume",
    "FailedCreatePodSandBox",
    "FailedPrepareDynamicResources",
}


async def logs(api: Kube, job: ElasticJob, pods: Sequence[str]) -> dict[str, str]:
    """Returns the end of each pod's log for the latest round. A log that can't be read is returned empty."""
    query = {
        "container": job.spec.trainer["name"],
        "timestamps": "true",
        "tailLines": "300",
        "limitBytes": "262144",
    }
    if job.status.history:
        query["sinceTime"] = f"{job.status.history[-1].start_time:%Y-%m-%dT%H:%M:%SZ}"

    async def fetch(pod: str) -> str:
        with suppress(ApiError):
            log = await api.request("GET", f"{client.path('pods', job.metadata.namespace, pod)}/log", None, query, 3)
            return log.decode(errors="replace")
        return ""

    return dict(zip(pods, await asyncio.gather(*map(fetch, pods)), strict=True))


class CreationWarnings:
    """Finds out why a pod is slow to be created. A volume that can't be mounted shows only in an Event."""

    def __init__(self, api: Kube, namespace: str) -> None:
        self._api, self._events = api, client.path("events", namespace)
        self._asked_at = -float("inf")
        self._answer: tuple[str, Problem] | None = None
        self.waiting = False  # whether some pod is being created, so that its Events may have to be read later

    async def add_to(self, pods: Mapping[str, Pod], clock: float) -> dict[str, Pod]:
        """Returns the pods, with a problem added to the one that has been stuck longest, if its Events name one."""
        creating = [p for p in pods.values() if p.phase is Phase.CREATING and not p.problem and not p.deleting]
        self.waiting = bool(creating)
        oldest = max(creating, key=lambda pod: pod.phase_age, default=None)
        if oldest is None or oldest.phase_age < STUCK_SECONDS:
            return dict(pods)
        if clock - self._asked_at >= max(STUCK_SECONDS, min(oldest.phase_age / 4, 60)):
            self._asked_at = clock
            with suppress(ApiError):
                self._answer = await self._ask(oldest)
        if self._answer and self._answer[0] == oldest.uid:
            return {**pods, oldest.name: replace(oldest, problem=self._answer[1])}
        return dict(pods)

    async def _ask(self, pod: Pod) -> tuple[str, Problem] | None:
        found = await self._api.send("GET", self._events, query={"fieldSelector": f"involvedObject.uid={pod.uid}"})
        # Any later event, such as the start of an image pull, means that the pod got past the failure.
        latest: Json = max(found["items"], key=lambda event: int(event["metadata"]["resourceVersion"]), default={})
        if latest.get("reason") in _CREATION_FAILURES:
            return pod.uid, Problem(latest["reason"], latest.get("message", ""))
        return None
