"""Runs one job's reconcile loop: it rate-limits the passes, times them, and retries those that fail."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from aiolimiter import AsyncLimiter
from prometheus_client import Counter, Histogram

from elasticjob.controller.children.facts import ClusterFacts
from elasticjob.controller.children.job_cache import StoredJob
from elasticjob.controller.job_log import JobLog
from elasticjob.controller.kube.backoff import Backoff
from elasticjob.controller.kube.client import ApiError, Kube
from elasticjob.controller.kube.throttle import JobThrottle
from elasticjob.controller.loop.backend import KubernetesBackend
from elasticjob.controller.loop.passes import make_pass
from elasticjob.controller.loop.wakeups import Wakeups
from elasticjob.controller.settings import Settings

DURATIONS = Histogram(
    "elasticjob_reconcile_seconds", "One pass over a job, without the work that it leaves running.", registry=None
)
ERRORS = Counter("elasticjob_reconcile_errors", "Passes and actions that failed, and are retried.", registry=None)

STUCK_SECONDS = 60  # far more than any request's timeout
# Workers can trigger passes at will, so each job gets ten a second, or two that write, with a burst of 20 s' worth.
_PASSES = (200, 20)
_WRITE_COST = 5


class Reconciler:
    """Makes passes over one job, each when something wakes it. Each job has its own, so none can hold up another."""

    def __init__(
        self,
        stored: StoredJob,
        api: Kube,
        throttle: JobThrottle,
        settings: Settings,
        facts: ClusterFacts,
        tunnelled: bool,
    ) -> None:
        self.name = f"{stored.namespace}/{stored.name}"
        self._log, self._wakeups, self._throttle = JobLog(self.name), Wakeups(), throttle
        self.wake = self._wakeups.wake
        self.wake("its loop has started")
        self.backend = KubernetesBackend(
            stored, api, throttle, settings, facts, tunnelled, self._log, self.wake, self._note_error
        )
        self.cache = self.backend.cache
        self._pace = AsyncLimiter(*_PASSES)
        self._began_at: float | None = None  # of the pass that is under way

    @property
    def stuck(self) -> bool:
        """Whether a pass has gone on for too long without a request, which fails the liveness probe."""
        began_at = self._began_at
        return began_at is not None and time.monotonic() - max(began_at, self._throttle.last_used) > STUCK_SECONDS

    async def run(self) -> None:
        """Makes passes until the job is gone. Kubernetes then deletes its children by their owner references."""
        backoff = Backoff()
        try:
            while not self.cache.gone:
                await self._pace.acquire(_WRITE_COST if self.backend.has_written else 1)
                self._log.debug("woken: %s", "; ".join(self._wakeups.take()) or "a deadline, or a retry")
                try:
                    with self._timed():
                        pause = min(await make_pass(self.backend, self._log), self.backend.due_in)
                except Exception as error:
                    self._note_error(error)
                    await asyncio.sleep(backoff.after(error))
                    continue
                backoff.reset()
                await self._wakeups.wait(pause)
        finally:
            self.backend.close()

    def _note_error(self, error: Exception) -> None:
        ERRORS.inc()
        self._log.warning("will retry: %s", error, exc_info=not isinstance(error, ApiError))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self._began_at = time.monotonic()
        try:
            with DURATIONS.time():
                yield
        finally:
            self._began_at = None
