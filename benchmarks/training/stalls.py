"""How long training stops at each kind of event, on the real cluster."""

import os
import signal
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

from benchmarks.figures import USUAL, WIDE
from benchmarks.table import Table, progress
from benchmarks.training.jobs import BASELINE, CONTENDERS, HEARTBEAT_TIMEOUT, running
from tests.support.processes import send_signal
from tests.support.waiting import until

EVICTION = "From the cut to the eviction"
LOST = "Committed steps lost in all of them"
SILENCES = ("Node frozen", "Node cut")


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
    lost = {contender: found[contender].pop(LOST) for contender in CONTENDERS}
    table = Table("Event", *CONTENDERS)
    for name, baseline in found[BASELINE].items():
        seconds = {contender: found[contender][name] for contender in CONTENDERS}
        if name == EVICTION:
            table.add(name, *(f"{value:.1f} s" for value in seconds.values()))
            for contender, value in seconds.items():
                table.ratio("eviction", contender, of=value, to=HEARTBEAT_TIMEOUT, margin=WIDE)
            continue
        del seconds[BASELINE]
        table.add(name, f"{baseline:.1f} s", *(f"{s:.2f} s (1/{baseline / s:.0f})" for s in seconds.values()))
        for contender, value in seconds.items():
            waits_for_the_timeout = contender == "Managed" and name in SILENCES
            table.ratio(name, contender, of=value, to=baseline, margin=USUAL if waits_for_the_timeout else WIDE)
    table.add(LOST, "", "", lost["Library"])
    table.count("steps lost", of=lost["Library"])
    yield table
