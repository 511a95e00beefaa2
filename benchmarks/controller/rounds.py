"""The cost of one round as jobs grow: real etcd, the operator's real feed and rules, and simulated members."""

import asyncio
import multiprocessing
import os
import queue
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from statistics import median

import urllib3

from benchmarks.controller import members
from benchmarks.figures import NARROW, WIDE
from benchmarks.table import Table, progress
from elasticjob.api.job import RENDEZVOUS, ElasticJob
from elasticjob.controller.decide import decide
from elasticjob.controller.etcd.certificates import client_context
from elasticjob.controller.launchers.managed.feed import Feed
from elasticjob.controller.loop.wakeups import Wakeups
from elasticjob.controller.planning.snapshot import Pod, Snapshot
from elasticjob.controller.planning.view import ManagedView, UnreachableError
from elasticjob.protocol import records
from tests.support import servers
from tests.support.api import ROOT, manifest

SIZES = (10, 100, 1000, 2048)
PYTORCH_SIZES = (10, 100)  # it does not finish even the second
HEARTBEAT_TIMEOUT = 60  # two cores renew all the leases
MEMBERS_A_PROCESS = 50
PYTORCH_TIMEOUT = 60
_REQUESTS = re.compile(r"^(?:grpc_server_started_total\{(?!.*KeepAlive)|etcd_http_received_total\{).* (\S+)$", re.M)
_processes = multiprocessing.get_context("spawn")


class Etcd:
    def __init__(self, folder):
        self.folder, self.port = folder, servers.free_port()
        self.tls = client_context(servers.write_certificates(folder))

    def requests(self):
        """As etcd counts them, without the renewals of leases."""
        metrics = urllib3.PoolManager(ssl_context=self.tls).request("GET", f"https://localhost:{self.port}/metrics")
        return round(sum(map(float, _REQUESTS.findall(metrics.data.decode()))))


@contextmanager
def _fresh_etcd():
    with tempfile.TemporaryDirectory() as folder:
        etcd = Etcd(Path(folder))
        with servers.job_etcd(etcd.folder, etcd.port):
            yield etcd


@contextmanager
def _process(target, *arguments):
    process = _processes.Process(target=target, args=arguments, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


class Operator:
    """The reconciler's loop, with the status kept in memory and every pod running."""

    def __init__(self, etcd, size):
        body = manifest(
            minNodes=size,
            maxNodes=size,
            heartbeatTimeoutSeconds=HEARTBEAT_TIMEOUT,
            failurePolicy={"resetAfterSeconds": 1},
        )
        body["metadata"] |= {"namespace": "bench", "uid": "0123456789", "generation": 1}
        self.job, self.order = ElasticJob.model_validate(body), None
        self.workers = [self.job.child_name(f"worker-{number}") for number in range(size)]
        store = self.job.child_name("etcd-0")
        self._pods = {name: Pod(name) for name in self.workers} | {store: Pod(store, role=RENDEZVOUS)}
        self._wakeups = Wakeups()
        self.feed = Feed(("127.0.0.1", etcd.port), "localhost", etcd.tls, HEARTBEAT_TIMEOUT, self._wakeups.wake)

    async def run_until(self, reached):
        async with asyncio.timeout(180):
            while True:
                self._wakeups.take()
                view = self.feed.view({})
                if isinstance(view, ManagedView) and reached(view):
                    return
                decision = decide(Snapshot(self.job, self._pods, "10.96.0.2", "agent", view), datetime.now(UTC))
                self.job = self.job.model_copy(update={"status": decision.status})
                for action in decision.actions:
                    if isinstance(action, records.Round):
                        self.order = action
                        with suppress(UnreachableError):  # as in the operator, the next pass tries again
                            await self.feed.apply(action)
                await self._wakeups.wait(decision.wake_in or 1)

    async def until_all_run(self, number):
        def all_run(view):
            return sum(r.running and r.round == number for r in view.registrations.values()) == len(self.workers)

        await self.run_until(all_run)


async def _ours(size, repeats):
    """From one member's failure, through the stop and the verdict, until all have reported in the next round."""
    seconds, requests, orders = [], [], _processes.Queue()
    with _fresh_etcd() as etcd, ExitStack() as processes:
        operator = Operator(etcd, size)
        for start in range(0, size, MEMBERS_A_PROCESS):
            pods = operator.workers[start : start + MEMBERS_A_PROCESS]
            processes.enter_context(_process(members.run_ours, etcd.port, etcd.folder, pods, HEARTBEAT_TIMEOUT, orders))
        await operator.until_all_run(1)
        for number in range(2, repeats + 2):
            await operator.run_until(lambda _: operator.job.status.failures == 0)
            before, started = etcd.requests(), time.monotonic()
            orders.put("fail")
            await operator.until_all_run(number)
            seconds.append(time.monotonic() - started)
            requests.append(etcd.requests() - before)
        operator.feed.close()
    return median(seconds), round(median(requests)), len(records.encode(operator.order)) / size


def _pytorchs(size):
    results = _processes.Queue()
    with _fresh_etcd() as etcd, _process(members.run_pytorchs, etcd.port, etcd.folder, size, results):
        try:
            results.get(timeout=PYTORCH_TIMEOUT)
            return f"{results.get(timeout=PYTORCH_TIMEOUT):.1f} s, {etcd.requests():,} requests"
        except queue.Empty:
            return f"unfinished after {PYTORCH_TIMEOUT} s"


def _released(repeats):
    """The seconds that 1,000 members take with the last release's code, by its own benchmark."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", os.environ["RELEASE"]], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        program = "import asyncio; from benchmarks.controller import rounds; "
        program += f"print(asyncio.run(rounds._ours(1000, {repeats}))[0])"
        env = os.environ | {"PYTHONPATH": f"{folder}/operator"}
        return float(subprocess.check_output([sys.executable, "-c", program], cwd=folder, env=env))


def measure(repeats):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    table = Table("Members", "PyTorch's handler", "Managed", "Bytes a member")
    found, released = {}, _released(repeats)
    for size in SIZES:
        progress(f"A round of {size}")
        seconds, requests, size_in_bytes = found[size] = asyncio.run(_ours(size, repeats))
        table.add(
            f"{size:,}",
            _pytorchs(size) if size in PYTORCH_SIZES else "",
            f"{seconds:.2f} s, {requests:,} requests",
            f"{size_in_bytes:.0f}",
        )
    _, fewest_requests, first_bytes = found[SIZES[0]]
    for smaller, size in pairwise(SIZES):
        seconds, requests, size_in_bytes = found[size]
        table.ratio(size, "time", of=seconds, to=found[smaller][0], margin=WIDE)
        table.ratio(size, "requests", of=requests / size, to=fewest_requests / SIZES[0], margin=NARROW)
        table.ratio(size, "bytes", of=size_in_bytes, to=first_bytes)
    table.ratio(1000, "against the release", of=found[1000][0], to=released)
    yield table
