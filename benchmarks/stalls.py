"""How long training stops at each kind of event, on the real cluster."""

import os
import signal
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

from benchmarks.jobs import BASELINE, CONTENDERS, HEARTBEAT_TIMEOUT, running
from benchmarks.table import Table, progress
from tests.e2e.cluster import timestamp

RELATIVE = ("Scale down", "Scale up", "Pod deleted", "Worker process killed")
SILENT = ("Node frozen", "Node cut")
EVICTION = "From the cut to the eviction"


class Trial:
    def __init__(self, cluster, job):
        self.cluster, self.job, self.seconds = cluster, job, defaultdict(list)

    @contextmanager
    def event(self, name):
        """Records the longest gap between two steps on the first member, which survives."""
        survivor, started = self.job.members()[0], time.time()
        yield
        times = [step.time for step in self.job.steps(survivor)]
        self.record(name, max(later - earlier for earlier, later in pairwise(times) if later > started))

    def record(self, name, seconds):
        self.seconds[name].append(seconds)
        progress(f"  {name}: {seconds:.2f} s")

    def settle(self, nodes, after_round=0):
        members = self.job.until_training(nodes, after_round, timeout=240)
        count = len(self.job.steps(members[0]))
        self.job.until(lambda: len(self.job.steps(members[0])) > count + 50, "some more steps")

    @contextmanager
    def change(self, name, nodes):
        before = self.job.status["round"]
        with self.event(name):
            yield
            self.settle(nodes, before)

    def run_once(self):
        cluster, job = self.cluster, self.job
        with self.change("Scale down", 2):
            job.edit(replicas=2)
        with self.change("Scale up", 3):
            job.edit(replicas=3)
        with self.change("Worker process killed", 3):
            os.kill(self.worker_process(job.members()[-1]), signal.SIGKILL)
        with self.change("Pod deleted", 3):
            cluster.delete_pod(job, job.members()[-1])

        # The lost node keeps its place until the survivors have resumed, so no replacement fits.
        node = job.node_of(victim := job.members()[-1])
        cluster.lend(node, room=False)
        with cluster.frozen(victim), self.change("Node frozen", 2):
            pass
        cluster.lend(node)
        self.settle(3)

        node = job.node_of(job.members()[-1])
        with cluster.cut(node):
            cut_at = time.time()
            with self.change("Node cut", 2):
                pass
        evicted = [past for past in job.status["history"] if past.get("verdict") == "NodeEvicted"][-1]
        self.record(EVICTION, timestamp(evicted["endTime"]) - cut_at)
        self.settle(3)

    def worker_process(self, pod):
        """Its id on the host, from the one that it has in its container."""
        inner = str(self.job.steps(pod)[-1].pid)
        for pid in self.cluster.processes(pod):
            with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
                if any(line.startswith("NSpid") and line.split()[-1] == inner for line in status):
                    return pid
        raise LookupError(f"{pod} has no process {inner}")


def stalls_of(contender, repeats):
    with running(contender, {"PAUSE": 0.02}) as (cluster, job):
        trial = Trial(cluster, job)
        trial.settle(3)
        for repeat in range(repeats):
            progress(f"{contender}, {repeat + 1} of {repeats}")
            trial.run_once()
    return {name: median(seconds) for name, seconds in trial.seconds.items()}


def measure(repeats):
    found = {contender: stalls_of(contender, repeats) for contender in reversed(CONTENDERS)}
    baseline, managed = found[BASELINE], found["Managed"]
    table = Table("Event", BASELINE, "Managed", "Target for Managed")
    for name in RELATIVE:
        ratio = baseline[name] / managed[name]
        table.add(name, f"{baseline[name]:.1f} s", f"{managed[name]:.2f} s (1/{ratio:.0f})", "1/5", met=ratio >= 5)
    for name in SILENT:
        limit = HEARTBEAT_TIMEOUT + 2
        table.add(name, f"{baseline[name]:.1f} s", f"{managed[name]:.2f} s", f"{limit} s", met=managed[name] <= limit)
    limit, times = HEARTBEAT_TIMEOUT + 3, (baseline[EVICTION], managed[EVICTION])
    table.add(EVICTION, *(f"{seconds:.1f} s" for seconds in times), f"{limit} s, for both", met=max(times) <= limit)
    yield table
