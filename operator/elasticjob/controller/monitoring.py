"""Serves `/healthz` and `/metrics`. A job's series are computed from its status at each scrape, and vanish with it."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import cast

from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, Metric, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from elasticjob.api import goodput
from elasticjob.api.job import ElasticJob
from elasticjob.api.terms import Reason
from elasticjob.controller.loop import reconciler
from elasticjob.controller.loop.registry import JobRegistry

# During a scrape, the event loop waits this long for the GIL after each system call. Python's default is 5 ms.
_GIL_SECONDS = 0.0002
_GAUGES = {
    "nodes": "Nodes that are training now.",
    "min_nodes": "The fewest nodes that the job can train on.",
    "wanted_nodes": "Nodes that the job would train on if there were room.",
    "failures": "Failures counted against backoffLimit. Healthy training sets it back to zero.",
    "steps": "The job's progress in steps.",
    "loss": "What rank 0 passes to backward() in a step, as a mean over about a second.",
    "last_step_timestamp_seconds": "When a step was last recorded; before the first, when training began.",
    "steps_per_second": "Recent steps per second. It is 0 while the job takes no steps.",
    "hung": "1 while the condition Progressing is False.",
    "slow_ranks": "Ranks that are reported as slow.",
    "stall_seconds": "Time lost to stalls, hangs and repeated steps since the first step, apart from suspensions.",
    "goodput_ratio": "The share of the time since the first step, apart from suspensions, that was spent training.",
    "efficiency_ratio": "The share of the job's node time that its kept steps would need at the full size.",
    "pace_ratio": "The kept steps, as a share of those that the full size would have taken.",
}
_COUNTERS = {"rounds": "Rounds that have started.", "evictions": "Nodes evicted because their heartbeats stopped."}


class JobCollector(Collector):
    """Gives Prometheus the series of each job that this replica runs."""

    def __init__(self, jobs: JobRegistry) -> None:
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        jobs, columns = self._jobs.led_jobs(), defaultdict[str, list[float | None]](list)
        for job in jobs:
            for name, value in _values_of(job).items():
                columns[name].append(value)
        states = (Sample("elasticjob_job_state", _labels(job) | {"state": job.status.state.value}, 1) for job in jobs)
        yield _family("state", "1 for the job's state.", "gauge", states)
        for kind, suffix, texts in (("gauge", "", _GAUGES), ("counter", "_total", _COUNTERS)):
            for name, text in texts.items():
                yield _family(name, text, kind, _samples(f"elasticjob_job_{name}{suffix}", jobs, columns[name]))


def _family(name: str, text: str, kind: str, samples: Iterator[Sample]) -> Metric:
    """Returns a family whose samples are made as they are encoded.

    Lists of them would bring on a full garbage collection, which stops the event loop.
    """
    family = Metric(f"elasticjob_job_{name}", text, kind)
    family.samples = cast(list[Sample], samples)
    return family


def _samples(name: str, jobs: list[ElasticJob], values: list[float | None]) -> Iterator[Sample]:
    return (Sample(name, _labels(job), value) for job, value in zip(jobs, values, strict=True) if value is not None)


def _labels(job: ElasticJob) -> dict[str, str]:
    return {"namespace": job.metadata.namespace, "elasticjob": job.metadata.name}  # Prometheus keeps `job` for itself


def _values_of(job: ElasticJob) -> dict[str, float | None]:
    spec, status = job.status.narrow(job.spec), job.status
    spent = goodput.time_spent(job, datetime.now(UTC))
    first_round = status.history[0].start_time if spec.managed and status.history else None
    stepped_at = status.progress.time if status.progress else first_round
    return {
        "nodes": status.nodes,
        "min_nodes": spec.fewest_nodes,
        "wanted_nodes": spec.size_with(spec.wanted_nodes),
        "failures": status.failures,
        "steps": status.progress.step if status.progress else None,
        "loss": status.progress.loss if status.progress else None,
        "last_step_timestamp_seconds": stepped_at.timestamp() if stepped_at else None,
        "steps_per_second": status.steps_per_second,
        "hung": int(status.is_hung),
        "slow_ranks": sum(suspect.reason == Reason.SLOW for suspect in status.suspects or ()),
        "stall_seconds": spent.stall_seconds,
        "goodput_ratio": spent.goodput,
        "efficiency_ratio": status.efficiency.share_of_node_time if status.efficiency else None,
        "pace_ratio": status.efficiency.share_of_full_pace if status.efficiency else None,
        "rounds": status.round,
        "evictions": status.evictions,
    }


@asynccontextmanager
async def serving(port: int, jobs: JobRegistry, is_leading: Callable[[], bool]) -> AsyncIterator[None]:
    """Serves `/healthz` and `/metrics` on that port while the context is open."""
    sys.setswitchinterval(_GIL_SECONDS)
    registry = CollectorRegistry()
    for collector in (JobCollector(jobs), reconciler.DURATIONS, reconciler.ERRORS):
        registry.register(collector)
    ProcessCollector(registry=registry)
    Gauge("elasticjob_leader", "1 on the replica that leads.", registry=registry).set_function(is_leading)

    async def health(_: web.Request) -> web.Response:
        """Fails if a reconciler is stuck. It shares their event loop, so if that is blocked there is no answer."""
        if stuck := jobs.stuck_jobs():
            return web.Response(status=500, text=f"reconciling is stuck: {', '.join(stuck[:10])}\n")
        return web.Response(text="ok\n")

    async def metrics(request: web.Request) -> web.Response:
        """Renders the metrics in a thread: thousands of jobs take a second, and no eviction should wait for that."""
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        response = web.Response(body=await asyncio.to_thread(encode, registry), headers={"Content-Type": content_type})
        response.enable_compression()
        return response

    application = web.Application()
    application.add_routes([web.get("/healthz", health), web.get("/metrics", metrics)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port).start()
        yield
    finally:
        await runner.cleanup()
