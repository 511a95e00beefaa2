"""The operator with fifty live jobs on the local cluster: what it costs at rest, and how it evicts under load."""

import os
import re
import signal
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.figures import WIDE
from benchmarks.table import Table, progress
from elasticjob.controller.kube.client import path
from tests.e2e.cluster import Cluster
from tests.support.api import Job, manifest

LIVE, FROZEN, STARTING = 50, 10, 500
SECONDS = 45
HEARTBEAT_TIMEOUT = 10
_DEFAULT_TIMEOUT = {"heartbeatTimeoutSeconds": HEARTBEAT_TIMEOUT}
_WRITES = re.compile(
    r'^apiserver_request_total\{.*resource="(?:elasticjobs|pods|services|secrets|events|networkpolicies)"'
    r'.*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".* (\S+)$',
    re.M,
)


def _writes(cluster):
    """By anyone, to any kind of object that a job has."""
    return round(sum(map(float, _WRITES.findall(cluster.api.kubectl("get", "--raw", "/metrics").stdout))))


def _processor_seconds(cluster, pod):
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in cluster.processes(pod))
    return sum(int(stat[11]) + int(stat[12]) for stat in fields) / os.sysconf("SC_CLK_TCK")


def start_idler(cluster, name, nodes):
    command, script = ["sh", "-c", "exec python {script}"], Path(__file__).with_name("idler.py")
    spec = {"minNodes": 1, "maxNodes": nodes} | _DEFAULT_TIMEOUT
    return cluster.run(name, command, pod={"affinity": {}}, script=script, **spec)


def _start_all(start):
    progress(f"Starting {LIVE} jobs")
    jobs = []
    for number in range(LIVE):
        jobs.append(start(number))
        jobs[max(0, number - 4)].until_condition("Running")
    return jobs


def _at_rest(cluster, jobs, title):
    for job in jobs:
        job.until_condition("Degraded", "False")
    time.sleep(SECONDS)  # an etcd is watched more closely at first
    pods = sorted(cluster.operator_pods(), key=cluster.leader().__eq__)
    writes, before = _writes(cluster), [_processor_seconds(cluster, pod) for pod in pods]
    time.sleep(SECONDS)
    standby, leader = (
        (_processor_seconds(cluster, pod) - then) / SECONDS for pod, then in zip(pods, before, strict=True)
    )
    writes = _writes(cluster) - writes
    table = Table(title, "The standby", "The leader")
    table.add("Share of a core", f"{standby:.1%}", f"{leader:.1%}")
    table.add(f"Writes in {SECONDS} s, apart from the Lease", "", writes)
    table.ratio("leader", of=leader)
    table.count("writes", of=writes)
    return table


def evict(cluster, job, meanwhile=lambda: None):
    """From the end of the lease to the order to stop, both as the survivors see them."""
    victim, number = job.members()[-1], job.status["round"]
    cluster.signal(victim, signal.SIGSTOP)
    meanwhile()
    expired, stopped = job.folder / f"expired-{victim}", job.folder / f"stopped-{number}"
    job.until(lambda: stopped.exists() and expired.exists(), "the eviction")
    return min(map(float, stopped.read_text().split())) - min(map(float, expired.read_text().split()))


def measure_polling(_repeats):
    """Each job's one member is a real torchrun, of about 200 MiB."""
    cluster = Cluster("Torchrun")
    command, spec = ["torchrun", "--no-python", "sleep", "3600"], {"minNodes": 1, "maxNodes": 1} | _DEFAULT_TIMEOUT
    with cluster.undo:
        jobs = _start_all(lambda number: cluster.run(f"live{number}", command, pod={"affinity": {}}, **spec))
        yield _at_rest(cluster, jobs, f"{LIVE} idle Torchrun jobs")


def measure(_repeats):
    cluster = Cluster("Managed")
    with cluster.undo, ExitStack() as frozen:
        jobs = _start_all(lambda number: start_idler(cluster, f"live{number}", 3 if number < 4 else 1))
        yield _at_rest(cluster, jobs, f"{LIVE} idle jobs")

        progress("Evicting")
        quiet = evict(cluster, jobs[0])
        for node in ("node1", "node2"):  # two cores can't run another 500 etcds
            cluster.api.kubectl("cordon", node)
            cluster.undo.callback(cluster.api.kubectl, "uncordon", node)
        for plural in ("pods", "elasticjobs"):  # undone in reverse, and so before the nodes take pods again
            cluster.undo.callback(cluster.api.kubectl, "delete", "--raw", path(plural, cluster.namespace))

        def freeze_and_flood():
            for job in jobs[-FROZEN:]:
                frozen.enter_context(cluster.frozen(job.status["rendezvous"]["podName"]))
            for number in range(STARTING):
                body = manifest(f"starting{number}", pod={"schedulerName": "none"}, maxNodes=4)
                jobs.append(Job(cluster.api, cluster.namespace, body))

        loaded = [evict(cluster, jobs[1], freeze_and_flood), *(evict(cluster, job) for job in jobs[2:4])]
        assert not jobs[-1].children("pods", "worker"), "the load ended too soon"
        table = Table("Eviction", f"{LIVE} idle jobs", f"{FROZEN} etcds frozen, {STARTING} jobs starting")
        cells = f"{quiet:.2f} s", ", ".join(f"{seconds:.2f} s" for seconds in loaded)
        table.add("From the expiry to the survivors' order", *cells)
        table.ratio("eviction", of=max(quiet, *loaded), to=HEARTBEAT_TIMEOUT, margin=WIDE)
        yield table
