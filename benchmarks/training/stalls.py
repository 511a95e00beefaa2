"""How long training stops at each kind of event, on the real cluster."""

import os
import signal
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

from benchmarks.table import Table, progress
from benchmarks.training.jobs import CONTENDERS, HEARTBEAT_TIMEOUT, running
from tests.support.processes import send_signal
from tests.support.waiting import until

EVICTION = "From the cut to the eviction"
LOST = "Committed steps lost in all of them"
# Of the baseline's stall, for Managed and for the library. A killed process has to start again in either.
FRACTIONS = {"Scale down": (5, 20), "Scale up": (5, 20), "Pod deleted": (5, 20), "Worker process killed": (5, 5)}
# Seconds beyond the heartbeat timeout.
MARGINS = {
    "Node frozen": {"Managed": 2, "Library": 1},
    "Node cut": {"Managed": 2, "Library": 1},
    EVICTION: dict.fromkeys(CONTENDERS, 3),
}


class Trial:
    STEPS_TO_SETTLE = 50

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
        self.job.until(lambda: len(self.job.steps(members[0])) > count + self.STEPS_TO_SETTLE, "some more steps")

    @contextmanager
    def change(self, name, nodes):
        before = self.job.status["round"]
        with self.event(name):
            yield
            self.settle(nodes, before)

    def resize(self, repeat):
        cluster, job = self.cluster, self.job
        with self.change("Scale down", 2):
            job.edit(replicas=2)
        with self.change("Scale up", 3):
            job.edit(replicas=3)
        with self.change("Pod deleted", 3):
            cluster.delete_pod(job, job.members()[-1])

    def shrink_grow_and_lose_a_node(self):
        cluster, job = self.cluster, self.job
        with self.change("Shrink", 2):
            job.edit(replicas=2)
        with self.change("Growth", 3):
            job.edit(replicas=3)
        node = job.node_of(victim := job.members()[-1])
        cluster.lend(node, room=False)  # so that the replacement's joining is no part of this stall
        with self.change("Killed node", 2):
            pids = cluster.processes(victim)
            send_signal(pids, signal.SIGSTOP)  # or it could save, on the signal that comes with the deletion
            cluster.delete_pod(job, victim, grace=0)
            send_signal(pids, signal.SIGKILL)
        cluster.lend(node)

    def inflict_faults(self, repeat):
        job = self.job
        with self.change("Worker process killed", 3):
            # Not the same node twice in a row, or the job would shun it.
            os.kill(worker_process(self.cluster, job, job.members()[1 + repeat % 2]), signal.SIGKILL)

        self.lose_nodes()

    def lose_nodes(self):
        """One is frozen, and then one is cut off. Each stays so until it is evicted."""
        cluster, job = self.cluster, self.job
        # The lost node keeps its place until the survivors have resumed, so no replacement fits.
        node = job.node_of(victim := job.members()[-1])
        cluster.lend(node, room=False)
        with cluster.frozen(victim), self.change("Node frozen", 2):
            self.until_evicted(victim)
        cluster.lend(node)
        self.settle(3)

        with cluster.cut(job.node_of(victim := job.members()[-1])), self.change("Node cut", 2):
            self.record(EVICTION, self.until_evicted(victim))
        self.settle(3)

    def until_evicted(self, pod):
        started = time.time()
        until(lambda: pod not in [worker["name"] for worker in self.job.status["workers"]], "the eviction")
        return time.time() - started


def worker_process(cluster, job, pod):
    """Its id on the host, from the one that it has in its container."""
    inner = str(job.steps(pod)[-1].pid)
    for pid in cluster.processes(pod):
        with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
            if any(line.startswith("NSpid") and line.split()[-1] == inner for line in status):
                return pid
    raise LookupError(f"{pod} has no process {inner}")


def stalls_of(contender, events, repeats):
    with running(contender, {"WORK": 0.06}) as (cluster, job):
        trial = Trial(cluster, job)
        trial.settle(3)
        for repeat in range(repeats):
            progress(f"{contender}, {repeat + 1} of {repeats}")
            events(trial, repeat)
        numbers = [step.number for step in job.steps(job.members()[0])]
    repeated = sum(max(0, earlier + 1 - later) for earlier, later in pairwise(numbers))
    return {name: median(seconds) for name, seconds in trial.seconds.items()} | {LOST: repeated}


def measure(events, repeats):
    """`events` is `Trial.resize` or `Trial.inflict_faults`."""
    found = {contender: stalls_of(contender, events, repeats) for contender in reversed(CONTENDERS)}
    happened = found[CONTENDERS[0]]
    table = Table("Event", *CONTENDERS, "Targets")
    for name, (for_managed, for_library) in (item for item in FRACTIONS.items() if item[0] in happened):
        baseline, *ours = (found[contender][name] for contender in CONTENDERS)
        cells = (f"{seconds:.2f} s (1/{baseline / seconds:.0f})" for seconds in ours)
        met = ours[0] <= baseline / for_managed and ours[1] <= baseline / for_library
        table.add(name, f"{baseline:.1f} s", *cells, f"1/{for_managed}, 1/{for_library}", met=met)
    for name, margins in (item for item in MARGINS.items() if item[0] in happened):
        seconds = {contender: found[contender][name] for contender in CONTENDERS}
        limits = {contender: HEARTBEAT_TIMEOUT + margin for contender, margin in margins.items()}
        met = all(seconds[contender] <= limit for contender, limit in limits.items())
        cells = (f"{value:.1f} s" for value in seconds.values())
        table.add(name, *cells, ", ".join(f"{limit} s" for limit in limits.values()), met=met)
    table.add(LOST, "", "", found["Library"][LOST], "0", met=found["Library"][LOST] == 0)
    yield table
