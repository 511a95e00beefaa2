"""Makes one reconcile pass over a job: it observes, decides, writes the status, and acts."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Protocol

from elasticjob.api.job import ElasticJob
from elasticjob.api.status import Status
from elasticjob.controller.decide import decide
from elasticjob.controller.job_log import JobLog
from elasticjob.controller.planning.decision import Decision
from elasticjob.controller.planning.snapshot import Snapshot


class Backend(Protocol):
    """Where one job is stored and its pods run. There are two: Kubernetes, and local processes."""

    async def observe(self) -> Snapshot | None:
        """Returns a snapshot of the job and its children, or None if the job is gone."""

    async def logs(self, job: ElasticJob, pods: Sequence[str]) -> Mapping[str, str]:
        """Returns the end of each pod's log, by pod name."""

    async def write_status(self, status: Status) -> bool:
        """Stores the status. Returns False if the job has changed since it was observed."""

    async def act(self, job: ElasticJob, decision: Decision) -> None:
        """Carries out the decision's actions, and posts its Events."""


async def make_pass(backend: Backend, log: JobLog) -> float:
    """Reconciles the job once, and returns the most seconds that the next pass may wait."""
    if (snapshot := await backend.observe()) is None:
        return 0
    decision = await _decide(backend, snapshot, log)
    wake_at = time.monotonic() + (decision.wake_in or math.inf)
    if not await backend.write_status(decision.status):
        log.debug("the job has changed meanwhile, so that decision is discarded")
        return 0
    await backend.act(snapshot.job.model_copy(update={"status": decision.status}), decision)
    return wake_at - time.monotonic()


async def _decide(backend: Backend, snapshot: Snapshot, log: JobLog) -> Decision:
    traced = log.isEnabledFor(logging.DEBUG)
    decision = decide(snapshot, datetime.now(UTC), traced)
    if decision.logs_wanted:
        logs = await backend.logs(snapshot.job, decision.logs_wanted)
        decision = decide(replace(snapshot, logs=logs), datetime.now(UTC), traced)
    for line in decision.trace:
        log.debug("rule %s", line)
    return decision
