"""Posts a job's Events."""

from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from elasticjob.api.job import API_VERSION, GROUP, KIND, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.job_log import JobLog
from elasticjob.controller.kube import client
from elasticjob.controller.kube.client import ApiError, Kube
from elasticjob.controller.planning.decision import Event

_MOST_OF_ONE_REASON = 10  # in one pass; the rest are only logged
_MOST_WAITING = 100


class EventQueue:
    """Logs a job's Events and queues them for posting. Some may be dropped, since the status has the same facts."""

    def __init__(self, api: Kube, log: JobLog) -> None:
        self._api, self._log = api, log
        self._waiting: deque[Json] = deque(maxlen=_MOST_WAITING)

    def add(self, job: ElasticJob, events: Sequence[Event]) -> None:
        seen = Counter[str]()
        for event in events:
            self._log.info("%s: %s", event.reason, event.message, extra={"reason": event.reason})
            seen[event.reason] += 1
            if seen[event.reason] <= _MOST_OF_ONE_REASON:
                self._waiting.append(_body(job, event))

    async def post(self) -> None:
        """Posts the queued Events in order, until none is left."""
        while self._waiting:
            body = self._waiting.popleft()
            with suppress(ApiError):
                await self._api.send("POST", client.path("events", body["metadata"]["namespace"]), body)


def _body(job: ElasticJob, event: Event) -> Json:
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    subject = {"apiVersion": API_VERSION, "kind": KIND, **job.metadata.model_dump(include={"name", "namespace", "uid"})}
    if event.machine:  # as the kubelet names its own Node
        subject = {"apiVersion": "v1", "kind": "Node", "name": event.machine, "uid": event.machine}
    return {
        "metadata": {"generateName": f"{subject['name']}-", "namespace": subject.get("namespace", "default")},
        "involvedObject": subject,
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "message": event.message,
        "source": {"component": "elasticjob"},
        "reportingComponent": f"{GROUP}/operator",
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
