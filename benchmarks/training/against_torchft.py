"""The longest gap between two steps at each kind of event, with the library and with torchft."""

import os
import signal
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

from benchmarks.figures import WIDE
from benchmarks.table import Table, progress
from benchmarks.training import jobs, torchft_job
from benchmarks.training.stalls import worker_process

SMALL = {"PAUSE": 0.057}  # with the model's own work, a step takes 60 ms
LARGE = {"WIDTH": 1863, "LAYERS": 24, "BATCH": 6, "PAUSE": 0}  # 1 GB with Adam's moments


class Trial:
    """It goes by the first member's log alone, which both contenders have."""

    def __init__(self, cluster, job, nodes, steps_to_settle):
        self.cluster, self.job, self._steps_to_settle = cluster, job, steps_to_settle
        self.gaps, self.paces = defaultdict(list), defaultdict(list)
        self._survivor = job.until_training(nodes, timeout=300)[0]
        self._pace = self.settle(nodes)

    def settle(self, nodes):
        """Waits for steady steps at that size, and returns their length."""
        self.job.until_training(nodes, timeout=300)
        count = len(self.job.steps(self._survivor)) + self._steps_to_settle
        self.job.until(lambda: len(self.job.steps(self._survivor)) > count, "some more steps")
        return median(self._gaps()[-self._steps_to_settle :])

    @contextmanager
    def event(self, name, nodes):
        """A step is the longer of those before and after, since the size changes it."""
        first = len(self._gaps())
        yield
        before, self._pace = self._pace, self.settle(nodes)
        self.gaps[name].append(max(self._gaps()[first:]))
        self.paces[name].append(max(before, self._pace))
        progress(f"  {name}: {self.gaps[name][-1]:.3f} s, with steps of {before:.3f} and {self._pace:.3f} s")

    def resize(self):
        with self.event("A shrink", 2):
            self.job.edit(replicas=2)
        with self.event("A growth", 3):
            self.job.edit(replicas=3)

    def grow_large(self):
        with self.event("A growth with 1 GB of state", 2):
            self.job.edit(replicas=2)
        with self.event("", 1):
            self.job.edit(replicas=1)

    def inflict_faults(self):
        cluster, job = self.cluster, self.job
        self._until_forgiven()
        with self.event("A killed process", 3):
            victim = job.members()[1]
            pid = job.steps(victim)[-1].pid
            os.kill(worker_process(cluster, job, victim), signal.SIGKILL)
            job.until(lambda: job.steps(victim)[-1].pid != pid, "another process")
        self._until_forgiven()
        with self.event("A killed container", 2):
            cluster.signal(job.members()[-1], signal.SIGKILL)
        self._replace_the_last()
        with cluster.frozen(job.members()[-1]), self.event("A frozen node", 2):
            job.until(lambda: job.steps(self._survivor)[-1].world == 2, "the others to go on")
            time.sleep(jobs.HEARTBEAT_TIMEOUT)  # so that whatever its expiry causes is a part of this
        self._replace_the_last()

    def _until_forgiven(self):
        """Or the back-off after a second failure would be measured."""
        self.job.until(lambda: not self.job.status.get("failures"), "earlier failures to be forgiven")

    def _replace_the_last(self):
        with self.event("", 3):
            self.job.edit(replicas=2)
            self.job.edit(replicas=3)

    def _gaps(self):
        return [later.time - earlier.time for earlier, later in pairwise(self.job.steps(self._survivor))]


def _running(contender, env, nodes):
    """torchft's timeouts are as short as its steps allow."""
    if contender == "Library":
        return jobs.running(
            contender, env, minNodes=1, replicas=nodes, **({} if env is SMALL else {"heartbeatTimeoutSeconds": 10})
        )
    return torchft_job.running(env, nodes, *((0.1, 1) if env is SMALL else (1, 20)), jobs.HEARTBEAT_TIMEOUT)


def _results_of(contender, env, nodes, events, repeats):
    progress(contender)
    with _running(contender, env, nodes) as (cluster, job):
        trial = Trial(cluster, job, nodes, 40 if env is SMALL else 8)
        for _ in range(repeats):
            events(trial)
    return {name: (median(gaps), median(trial.paces[name])) for name, gaps in trial.gaps.items() if name}


def _measure(env, nodes, events, repeats):
    table = Table("Event", "torchft", "Library")
    ours, theirs = (_results_of(contender, env, nodes, events, repeats) for contender in ("Library", "torchft"))
    for name, (gap, step) in ours.items():
        cells = (
            f"{seconds:.2f} s ({seconds / pace:.1f} steps of {pace:.2f} s)"
            for seconds, pace in (theirs[name], (gap, step))
        )
        table.add(name, *cells)
        table.ratio(name, of=gap, to=theirs[name][0], margin=WIDE)
    yield table


def measure_resizes(repeats):
    return _measure(SMALL, 3, Trial.resize, repeats)


def measure_large_growth(repeats):
    return _measure(LARGE, 1, Trial.grow_large, repeats)


def measure_faults(repeats):
    return _measure(SMALL, 3, Trial.inflict_faults, repeats)
