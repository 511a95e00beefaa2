"""How soon a job that uses the library gives a pod's quota back. The benchmark writes what Kueue would write."""

import time
from pathlib import Path
from statistics import median

from benchmarks.table import Table, progress
from benchmarks.training.jobs import running
from benchmarks.training.stalls import Trial
from elasticjob.api.job import QUEUE_LABEL
from tests.integration.controller.scheduling import kueue
from tests.support.waiting import until


def measure(repeats):
    with running("Library", {"WORK": 0.06}, suspend=True) as (cluster, job):
        kueue.install(cluster.api)
        cluster.api.patch(job.path, {"metadata": {"labels": {QUEUE_LABEL: "queue"}}, "spec": {"suspend": False}})
        queue, trial = kueue.Queue(job), Trial(cluster, job)
        queue.until_workloads(1)
        queue.admit(0)

        def until_the_exit(shrink):
            job.edit(replicas=3)
            queue.until_workloads(2)
            queue.admit(1)
            trial.settle(3)
            (surplus,) = (worker["name"] for worker in job.status["workers"] if worker.get("surplus"))
            processes, started = [Path(f"/proc/{pid}") for pid in cluster.processes(surplus)], time.monotonic()
            shrink()
            until(lambda: not any(process.exists() for process in processes), "the pod's exit", interval=0.01)
            progress(f"  {(seconds := time.monotonic() - started):.2f} s")
            job.until(lambda: not any("admission" in body.get("status", {}) for body in queue.workloads()[1:]), "quota")
            return seconds

        shrinks = (lambda: job.edit(replicas=2)), (lambda: queue.answer(1, reason="Preempted", Evicted=True))
        runs = [[until_the_exit(shrink) for shrink in shrinks] for _ in range(repeats)]
    plain, reclaimed = map(median, zip(*runs, strict=True))
    table = Table("A shrink", "By `replicas`", "By Kueue")
    cells = f"{plain:.2f} s", f"{reclaimed:.2f} s ({reclaimed / plain:.2f}x)"
    table.add("Until the pod's processes have exited", *cells)
    table.ratio("by Kueue", of=reclaimed, to=plain)
    yield table
