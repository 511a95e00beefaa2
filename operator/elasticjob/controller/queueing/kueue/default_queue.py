"""Finds out whether a namespace has the LocalQueue that Kueue gives to a job without a queue's label."""

import asyncio
import math
import time

from elasticjob.api.job import DEFAULT_QUEUE, QUEUE_LABEL, ElasticJob
from elasticjob.controller.kube import client
from elasticjob.controller.kube.client import ApiError, Kube
from elasticjob.controller.queueing.kueue import workload

_KEPT_SECONDS = 2  # so that a sweep of jobs asks only now and then


class DefaultQueues:
    """Asks the API server, and keeps its answers briefly."""

    def __init__(self, api: Kube) -> None:
        self._api, self._lock = api, asyncio.Lock()
        self._answers: dict[str, bool] = {}
        self._kept_until = -math.inf

    async def take(self, job: ElasticJob) -> bool:
        """Whether the default queue takes the job. One that has begun outside any queue stays outside."""
        status, namespace = job.status, job.metadata.namespace
        is_labelled = QUEUE_LABEL in job.metadata.labels or QUEUE_LABEL in job.spec.template_metadata("labels")
        if is_labelled or status.completion_time or job.spec.suspend or (status.pods_named and not status.times_queued):
            return False
        if status.queue and status.queue.name == DEFAULT_QUEUE:  # it stays there, as a job with that label would
            return True
        async with self._lock:
            if time.monotonic() >= self._kept_until:
                self._answers, self._kept_until = {}, time.monotonic() + _KEPT_SECONDS
            if namespace not in self._answers:
                self._answers[namespace] = await self._exists_in(namespace)
            return self._answers[namespace]

    async def _exists_in(self, namespace: str) -> bool:
        try:
            return bool(await self._api.get(client.path("localqueues", namespace, DEFAULT_QUEUE, workload.API_VERSION)))
        except ApiError as error:
            if error.transient:
                raise
            return False
