"""The operator's own speed and size, on a real API server without nodes."""

import re
import signal
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.figures import USUAL, WIDE
from benchmarks.table import Table, progress
from elasticjob.controller.kube.client import path
from elasticjob.controller.settings import ApiLimit, Timeouts
from tests.support import operators, servers
from tests.support.api import Job, manifest
from tests.support.waiting import until

UNLIMITED = {"writesPerSecond": 10**6, "burst": 10**6}
PODS = 1000
LEASE_SECONDS = Timeouts().lease


@contextmanager
def _control_plane():
    with tempfile.TemporaryDirectory() as folder, servers.control_plane(Path(folder)) as api:
        yield api, Path(folder)


@contextmanager
def _warm_operator(api, folder, **settings):
    with operators.running(api.kubeconfig, folder, **settings) as operator:
        Job(api, api.create_namespace(), manifest()).until_it_has_pods(3)
        yield operator


def count(api, plural, namespace):
    listing = api.get(f"{path(plural, namespace)}?limit=1")
    return len(listing["items"]) + listing["metadata"].get("remainingItemCount", 0)


def until_pods(api, namespace, pods):
    until(
        lambda: count(api, "pods", namespace) >= pods, f"{pods} pods", timeout=1800, interval=max(0.25, pods / 10_000)
    )


def peak_mebibytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def _many_jobs(total):
    """With no rate limit, which would set the time by itself."""
    progress(f"{total} jobs")
    with _control_plane() as (api, folder), _warm_operator(api, folder, apiLimit=UNLIMITED) as operator:
        namespace, at_rest, started = api.create_namespace(), peak_mebibytes(operator.process), time.monotonic()
        jobs = [Job(api, namespace, manifest(f"job{number}", maxNodes=4)) for number in range(total)]
        until_pods(api, namespace, 5 * total)  # with etcd's
        jobs[-1].until_it_has_pods(4)
        return time.monotonic() - started, peak_mebibytes(operator.process), at_rest


def _one_large_job():
    with _control_plane() as (api, folder), _warm_operator(api, folder):
        namespace, started = api.create_namespace(), time.monotonic()
        Job(api, namespace, manifest(maxNodes=PODS))
        until_pods(api, namespace, PODS + 1)
        return time.monotonic() - started


def _one_large_batch_job():
    limit = ApiLimit()
    flags = [f"--kube-api-qps={limit.writes_per_second}", f"--kube-api-burst={limit.burst}", "--controllers=job"]
    template = manifest(pod={"restartPolicy": "Never"})["spec"]["template"]
    with _control_plane() as (api, folder):
        command = [
            "kube-controller-manager",
            f"--kubeconfig={api.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
        ]
        with servers.running([*command, *flags], folder / "controller.log"):
            for size in (3, PODS):  # the first shows that it has started
                namespace, started = api.create_namespace(), time.monotonic()
                body = {"metadata": {"name": "job"}, "spec": {"parallelism": size, "template": template}}
                api.send("POST", f"/apis/batch/v1/namespaces/{namespace}/jobs", body)
                until_pods(api, namespace, size)
            return time.monotonic() - started


def measure_scale(repeats):
    runs = [(*_many_jobs(50), *_many_jobs(500)) for _ in range(repeats)]
    few_seconds, few_peak, _, seconds, peak, at_rest = map(median, zip(*runs, strict=True))
    table = Table("Jobs of 4 pods", "50", "500")
    table.add("Until all pods exist", f"{few_seconds:.1f} s", f"{seconds:.1f} s ({seconds / few_seconds:.1f}x)")
    table.ratio("time", of=seconds, to=few_seconds)
    larger = (peak - at_rest) / (few_peak - at_rest)
    table.add(f"Peak memory, from {at_rest:.0f} MiB", f"{few_peak:.0f} MiB", f"{peak:.0f} MiB (growth {larger:.1f}x)")
    table.ratio("memory", of=peak, to=at_rest)
    table.ratio("memory growth", of=peak - at_rest, to=few_peak - at_rest)
    yield table

    progress(f"One job of {PODS} pods")
    theirs, ours = _one_large_batch_job(), _one_large_job()
    table = Table("One job", "The built-in Job controller", "elasticjob")
    table.add(f"{PODS:,} pods", f"{theirs:.1f} s", f"{ours:.1f} s ({ours / theirs:.2f}x)")
    table.ratio("one large job", of=ours, to=theirs)
    yield table


def measure_failover(repeats):
    """From the signal until another replica has answered an edit that was made after it."""
    table = Table("The leader", "Median", "Longest")
    with _control_plane() as (api, folder), ExitStack() as replicas:
        job = Job(api, "default", manifest(suspend=True))

        def start():
            replica = replicas.enter_context(operators.running(api.kubeconfig, folder, "--lease=default/elasticjob"))
            replica.until(lambda: replica.metric("elasticjob_leader") is not None, "it to start")
            return replica

        leader = start()
        for event, number, margin in (("Is killed", signal.SIGKILL, USUAL), ("Stops cleanly", signal.SIGTERM, WIDE)):
            seconds = []
            for _ in range(repeats):
                leader.until(lambda leader=leader: leader.leads, "a leader")
                standby, started = start(), time.monotonic()
                leader.process.send_signal(number)
                standby.until(lambda standby=standby: standby.leads, "the takeover")
                job.edit(activeDeadlineSeconds=(generation := job.status["observedGeneration"]))
                job.until(lambda before=generation: job.status["observedGeneration"] > before, "an answer")
                seconds.append(time.monotonic() - started)
                leader = standby
            table.add(event, f"{median(seconds):.1f} s", f"{max(seconds):.1f} s")
            table.ratio(event, "median", of=median(seconds), to=LEASE_SECONDS, margin=margin)
            table.ratio(event, "longest", of=max(seconds), to=LEASE_SECONDS, margin=margin)
    yield table
