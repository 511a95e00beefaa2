"""The operator with 5,000 jobs on the local cluster's API server, beside a few that really run.

Two cores can't run their pods, so no scheduler takes those. kube-proxy is frozen, or it would follow their Services.
"""

import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import urllib3

from benchmarks.controller import idle_jobs, scale
from benchmarks.figures import WIDE
from benchmarks.table import Table, progress
from tests.e2e.cluster import OPERATOR, Cluster
from tests.support import operators
from tests.support.api import Job, manifest
from tests.support.processes import send_signal, with_arguments
from tests.support.waiting import until

FEW, MANY, EVICTIONS = 500, 5000, 6
_UNSCHEDULED = {"schedulerName": "none"}


def measure(_repeats):
    """Nothing is cleared up, which would take longer than the benchmark. Stop the cluster afterwards."""
    cluster = Cluster("Managed")
    live = [idle_jobs.start_idler(cluster, f"live{number}", 3) for number in range(EVICTIONS)]
    for job in live:
        job.until_condition("Degraded", "False")
    with _own_operator(cluster) as operator:
        for job in live:
            job.edit(activeDeadlineSeconds=10**6)
            job.until(lambda job=job: job.status["observedGeneration"] == 2, "the new operator's answer")
        few, few_peak, _ = _start(cluster, operator, FEW, [])
        many, peak, delays = _start(cluster, operator, MANY, live)

    table = Table("Jobs of 4 pods", f"{FEW}", f"{MANY:,}")
    many += few
    table.add("Until all pods exist", f"{few:.0f} s", f"{many:.0f} s ({many / few:.1f}x)")
    table.add("Peak memory", f"{few_peak:.0f} MiB", f"{peak:.0f} MiB")
    for name, found in {"without a scrape": delays[::2], "in a scrape": delays[1::2]}.items():
        table.add(f"From an expiry to the order, {name}", "", ", ".join(f"{seconds:.2f} s" for seconds in found))
        table.ratio(f"eviction {name}", of=max(found), to=idle_jobs.HEARTBEAT_TIMEOUT, margin=WIDE)
    table.ratio("time", of=many, to=few)
    table.ratio("memory", of=peak, to=few_peak)
    yield table


@contextmanager
def _own_operator(cluster):
    """In place of the chart's, with no rate limit, which would set the time by itself."""
    proxies = with_arguments("kube-proxy", str(Path(cluster.api.kubeconfig).with_name("admin.conf")))
    settings = {"apiLimit": scale.UNLIMITED, "etcd": {"podSpec": _UNSCHEDULED}}
    cluster.api.patch(OPERATOR, {"spec": {"replicas": 0}})
    until(lambda: not cluster.operator_pods(), "the chart's operator to stop")
    send_signal(proxies, signal.SIGSTOP)
    with (
        tempfile.TemporaryDirectory() as folder,
        operators.running(cluster.api.kubeconfig, Path(folder), **settings) as own,
    ):
        yield own


@contextmanager
def _scraping(operator):
    """Scrapes the metrics without a pause, so that whatever happens in the block meets a scrape."""
    is_over = threading.Event()

    def scrape():
        while not is_over.is_set():
            assert urllib3.request("GET", f"http://127.0.0.1:{operator.port}/metrics", timeout=120).status == 200

    with ThreadPoolExecutor() as pool:
        scraping = pool.submit(scrape)
        try:
            yield
        finally:
            is_over.set()
        scraping.result()


def _start(cluster, operator, total, live):
    """Adds jobs up to that total. Towards the end, each live job loses a node, and every second one in a scrape."""
    api, namespace = cluster.api, cluster.namespace
    progress(f"{total} jobs")
    started, pods = time.monotonic(), scale.count(api, "pods", namespace)
    numbers = range(0 if total == FEW else FEW, total)
    for number in numbers:
        Job(api, namespace, manifest(f"job{number}", pod=_UNSCHEDULED, maxNodes=4))
    delays = []
    for twentieths, job in enumerate(live, start=20 - len(live)):
        scale.until_pods(api, namespace, pods + 5 * len(numbers) * twentieths // 20)
        with _scraping(operator) if len(delays) % 2 else nullcontext():
            delays.append(idle_jobs.evict(cluster, job))
        progress(f"  an eviction after {time.monotonic() - started:.0f} s: {delays[-1]:.2f} s")
    scale.until_pods(api, namespace, pods + 5 * len(numbers))  # with etcd's
    seconds, peak = time.monotonic() - started, scale.peak_mebibytes(operator.process)
    progress(f"  {seconds:.0f} s, {peak:.0f} MiB")
    return seconds, peak, delays
