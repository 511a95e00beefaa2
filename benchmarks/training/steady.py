"""What a launcher costs while nothing happens.

A shared machine's speed drifts by more than the 1% in question. So the jobs run side by side, and take turns
of a quarter of a second. Every agent is then awake in every turn, so their processor time is given apart.
"""

import os
import re
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.table import Table
from benchmarks.training.jobs import BASELINE, CONTENDERS, running

STEPS_A_REPEAT = 300


def measure(repeats):
    with ExitStack() as stack:
        jobs = {}
        for turn, contender in enumerate(CONTENDERS):
            env = {"TURN": f"{turn}/{len(CONTENDERS)}", "WIDTH": 512}
            cluster, job = stack.enter_context(running(contender, env, maxNodes=2, pod={"affinity": None}))
            pod = job.until_training(2, timeout=240)[0]
            jobs[contender] = job, pod, cluster.processes(pod)

        started, before = time.time(), {name: _cpu_seconds(_agent(pids)) for name, (_, _, pids) in jobs.items()}
        while min(len(_step_times(job, pod, started)) for job, pod, _ in jobs.values()) < STEPS_A_REPEAT * repeats:
            time.sleep(5)
        elapsed = time.time() - started

        table = Table("Steady state", "Step", "Agent's share of a core", "Agent's RSS", "Pod's PSS", "Target")
        step = {name: median(_step_times(job, pod, started)) for name, (job, pod, _) in jobs.items()}
        for name, (_, _, pids) in jobs.items():
            excess = step[name] / step[BASELINE] - 1
            table.add(
                name,
                f"{step[name] * 1000:.2f} ms" + ("" if name == BASELINE else f" ({excess:+.1%})"),
                f"{(_cpu_seconds(_agent(pids)) - before[name]) / elapsed:.1%}",
                f"{_mebibytes(_agent(pids), 'Rss')} MiB",
                f"{sum(_mebibytes(pid, 'Pss') for pid in pids)} MiB",
                "" if name == BASELINE else "+1%",
                met=excess <= 0.01,
            )
    yield table


def _step_times(job, pod, since):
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
