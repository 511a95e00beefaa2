"""Runs one job on the local backend, with the operator's own reconcile passes."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

from elasticjob.api.job import ElasticJob, Metadata
from elasticjob.api.spec import Spec
from elasticjob.controller.job_log import JobLog
from elasticjob.controller.loop.passes import make_pass
from elasticjob.controller.loop.wakeups import Wakeups
from elasticjob.rehearsal.local.backend import LocalBackend

_LEAST_PAUSE = 0.01  # a rule may ask for the same order until the watch has shown it


@asynccontextmanager
async def running(name: str, spec: Spec, folder: Path, logs: Path) -> AsyncIterator[LocalBackend]:
    """Runs the job while the context is open, and leaves none of its processes behind."""
    metadata = Metadata(name=name, namespace="local", uid=uuid.uuid4().hex, creation_timestamp=datetime.now(UTC))
    wakeups = Wakeups()
    backend = LocalBackend(ElasticJob(metadata=metadata, spec=spec), folder, logs, wakeups.wake)

    async def make_passes() -> None:
        while True:
            wakeups.take()
            await wakeups.wait(await make_pass(backend, JobLog(name)))
            await asyncio.sleep(_LEAST_PAUSE)

    try:
        async with asyncio.TaskGroup() as tasks:
            passes = tasks.create_task(make_passes())
            yield backend
            passes.cancel()
    finally:
        await backend.close()
