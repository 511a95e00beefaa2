"""What a launcher costs while nothing happens.

A shared machine's speed drifts by more than the 1% in question. So the jobs run side by side, and take turns
of a quarter of a second. Every agent is then awake in every turn, so their processor time is given apart.
Two processes of the same script differ by more than 1% too, so each repeat has new ones.
"""

import os
import re
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.figures import NARROW
from benchmarks.table import Table
from benchmarks.training.jobs import BASELINE, CONTENDERS, running

STEPS_A_REPEAT = 300
# Or glibc hands the gradients' memory back in some processes and not in others, which changes a step by 5%.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 1 << 30}


class Reading(NamedTuple):
    step: float
    agent_cores: float
    agent_rss: int
    pod_pss: int


def measure(repeats):
    runs = [_side_by_side() for _ in range(repeats)]
    table = Table("Steady state", "Step", "Agent's share of a core", "Agent's RSS", "Pod's PSS")
    for name in CONTENDERS:
        usual = Reading(*map(median, zip(*(run[name] for run in runs), strict=True)))
        excesses = [run[name].step / run[BASELINE].step - 1 for run in runs]
        comparison = f" ({median(excesses):+.1%}; from {min(excesses):+.1%} to {max(excesses):+.1%})"
        table.add(
            name,
            f"{usual.step * 1000:.2f} ms" + ("" if name == BASELINE else comparison),
            f"{usual.agent_cores:.1%}",
            f"{usual.agent_rss:.0f} MiB",
            f"{usual.pod_pss:.0f} MiB",
        )
        if name != BASELINE:
            table.ratio(name, of=1 + median(excesses), margin=NARROW)
    yield table


def _side_by_side():
    with ExitStack() as stack:
        started = {}
        for turn, contender in enumerate(CONTENDERS):
            env = {"TURN": f"{turn}/{len(CONTENDERS)}", "WIDTH": 512} | KEEP_MEMORY
            started[contender] = stack.enter_context(running(contender, env, maxNodes=2, pod={"affinity": None}))
        jobs = {}
        for contender, (cluster, job) in started.items():
            pod = job.until_training(2, timeout=240)[0]
            jobs[contender] = job, pod, cluster.processes(pod)

        since, before = time.time(), {name: _cpu_seconds(_agent(pids)) for name, (_, _, pids) in jobs.items()}
        while min(len(step_times(job, pod, since)) for job, pod, _ in jobs.values()) < STEPS_A_REPEAT:
            time.sleep(2)
        elapsed = time.time() - since
        # Anew, because a fork server has meanwhile given way to one with the script's imports.
        jobs = {name: (job, pod, started[name][0].processes(pod)) for name, (job, pod, _) in jobs.items()}
        return {
            name: Reading(
                median(step_times(job, pod, since)),
                (_cpu_seconds(_agent(pids)) - before[name]) / elapsed,
                _mebibytes(_agent(pids), "Rss"),
                sum(_mebibytes(pid, "Pss") for pid in pids),
            )
            for name, (job, pod, pids) in jobs.items()
        }


def step_times(job, pod, since):
    return [later.time - earlier.time for earlier, later in pairwise(job.steps(pod)) if earlier.time > since]


def _agent(pids):
    return next(pid for pid in pids if re.match(rb"\S*python[^\0]*\0[^\0]*torchrun", _proc(pid, "cmdline")))


def _cpu_seconds(pid):
    user, system = _proc(pid, "stat").rpartition(b")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _mebibytes(pid, kind):
    return int(re.search(rf"^{kind}:\s*(\d+)", _proc(pid, "smaps_rollup").decode(), re.MULTILINE)[1]) // 1024


def _proc(pid, name):
    return Path(f"/proc/{pid}/{name}").read_bytes()
