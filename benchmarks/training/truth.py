"""Whether the status tells the truth: its suspects against seeded troubles, and its goodput against the scripts' logs.

The scripts mostly sleep, so several jobs can run side by side on a small machine.
"""

import json
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.table import Table, progress
from benchmarks.training import frameworks
from elasticjob.api import goodput
from elasticjob.api.job import ElasticJob
from tests.e2e.cluster import SCRIPTS, Cluster
from tests.support.processes import send_signal, with_variable

TRIALS, JOBS = 20, 4
LIMIT = 60
PAUSE_SECONDS = 40  # longer than a hang needs to be reported
SHARED = {"heartbeatTimeoutSeconds": 60, "pod": {"affinity": None}}


@contextmanager
def running(*words, **spec):
    cluster = Cluster("Managed")
    with cluster.undo:
        command = ["torchrun", "{script}", *words]
        yield cluster, cluster.run(script=SCRIPTS / "troubled.py", command=command, warm=True, **SHARED | spec)


def measure_suspects(_):
    with ThreadPoolExecutor(2 * JOBS) as pool:
        troubled, healthy = pool.map(_troubles, range(JOBS)), pool.map(_healthy_runs, range(JOBS))
        troubled, healthy = ([result for results in found for result in results] for found in (troubled, healthy))
    table = Table("Trials", "Result")
    for reason in ("Hung", "Slow"):
        trials = [(is_right, seconds) for kind, is_right, seconds in troubled if kind == reason]
        right, times = sum(is_right for is_right, _ in trials), [seconds for _, seconds in trials]
        result = f"{right} right, after {min(times):.0f} to {max(times):.0f} s"
        table.add(f"{len(trials)} of {reason}", result)
        table.count(reason, "wrong or late", of=sum(not is_right or seconds > LIMIT for is_right, seconds in trials))
    table.add(f"{len(healthy)} healthy runs", f"{sum(healthy)} with a suspect or a hang")
    table.count("false alarms", of=sum(healthy))
    yield table


def _words(number):
    """The jobs differ: plain or with the library, and with a DataLoader's process or without."""
    return ["library"] * (number % 2) + ["loaders"] * (number // 2)


def _troubles(number):
    chance, results = random.Random(number), []
    with running(*_words(number)) as (cluster, job):
        members = job.until_training(3, timeout=400)
        for trial in range(number, TRIALS, JOBS):
            job.until(lambda: _has_stepped_for(job, members[0], 30) and "suspects" not in job.status, "health", 200)
            trouble = {"rank": chance.randrange(3), "within": chance.choice(["computing", "loading"])}
            reason = ("Slow", "Hung")[(trial + trial // JOBS) % 2]
            if reason == "Hung":
                trouble["hang"] = ("sleep", "spin", "interpreter", "frozen")[trial // 2 % 4]
            else:
                trouble["factor"] = (1.5, 2, 3, 4, 5)[trial // JOBS]
                # A DataLoader's process works ahead, so only what it takes beyond a step holds the rank up.
                trouble["factor"] += trouble["within"] == "loading" and "loaders" in _words(number)
            results.append((reason, *_time_to_verdict(job, members, trouble, reason)))
            progress(f"{trouble}: {results[-1]}, {[s['message'] for s in job.status.get('suspects', [])]}")
            (job.folder / "trouble").unlink(missing_ok=True)
            cluster.signal(members[trouble["rank"]], signal.SIGCONT)
    return results


def _time_to_verdict(job, members, trouble, reason):
    began = time.monotonic()
    if trouble.get("hang") == "frozen":
        send_signal(_worker_of(job, members[trouble["rank"]]), signal.SIGSTOP)
    else:
        job.order("trouble", json.dumps(trouble))
    while not (found := job.status.get("suspects", [])) and time.monotonic() - began < 2 * LIMIT:
        time.sleep(1)
    return [(s["rank"], s["reason"]) for s in found] == [(trouble["rank"], reason)], time.monotonic() - began


def _healthy_runs(number):
    """Each is a round of its own, with uneven steps, rank 0's logging, and one long evaluation or checkpoint."""
    chance, results = random.Random(number), []
    with running(*_words(number), "resumes", minNodes=2, maxNodes=3, allowedNodes=[2]) as (_, job):
        for trial in range(number, TRIALS, JOBS):
            before, nodes = job.status.get("round", 0) * (trial >= JOBS), 2 + trial // JOBS % 2
            job.edit(allowedNodes=[nodes])
            first = job.until_training(nodes, before, timeout=400)[0]
            uneven = {"uneven": chance.uniform(0.2, 0.8)}
            job.order("trouble", json.dumps(uneven))
            job.until(lambda first=first: _has_stepped_for(job, first, 15), "steps")
            pause = {"pause": ("evaluation", "batches", "checkpoint")[trial % 3], "seconds": PAUSE_SECONDS}
            job.order("trouble", json.dumps(uneven | pause))
            job.until(lambda: "pause" not in (job.folder / "trouble").read_text(), "the pause to end", 200)
            job.until(lambda first=first: _has_stepped_for(job, first, 10), "steps")
            warnings = job.events("Hung") + job.events("Slow")
            results.append(len(warnings) > sum(results))
            progress(f"healthy, {uneven | pause}: {[event['message'] for event in warnings] or 'no suspect'}")
    return results


def _has_stepped_for(job, pod, seconds):
    """In one round, and with no pause."""
    now, steps = time.time(), job.steps(pod)
    recent = [step for step in steps if step.time > now - seconds - 2]
    times = [now - seconds - 2, *(step.time for step in recent), now]
    return len({step.group for step in recent}) == 1 and max(b - a for a, b in pairwise(times)) < 2


def _worker_of(job, pod):
    """Its process id on the host."""
    inside = re.compile(rf"^NSpid:.*\t{job.steps(pod)[-1].pid}$", re.MULTILINE)
    return [pid for pid in with_variable(f"HOSTNAME={pod}") if inside.search(Path(f"/proc/{pid}/status").read_text())]


def measure_goodput(_):
    scripts = {
        "Plain": lambda: running("resumes", minNodes=1, maxNodes=2),
        "Library": lambda: running("library", minNodes=1, maxNodes=2),
        "Trainer": lambda: frameworks.running("Trainer", "Restart", 0.1, {}, minNodes=1, maxNodes=2, **SHARED),
    }
    table = Table("Script", "By its logs", "By the status")
    with ThreadPoolExecutor(len(scripts)) as pool:
        for name, (true, told) in zip(scripts, pool.map(_goodput_of, scripts.values()), strict=True):
            table.add(name, f"{true:.1%}", f"{told:.1%}")
            table.count(name, "off by over 3 points", of=int(abs(true - told) > 0.03))
    yield table


def _goodput_of(script):
    """Through a shrink, a growth, a hang, and the loss of every node, which takes any script back to a checkpoint."""
    with script() as (cluster, job):

        def train(nodes, after_round):
            members = job.until_training(nodes, after_round, timeout=400)
            job.until(lambda: _has_stepped_for(job, members[0], 20), "steps")
            return members

        train(2, 0)
        for nodes in (1, 2):
            before = job.status["round"]
            job.edit(replicas=nodes)
            members = train(nodes, before)
        send_signal(frozen := _worker_of(job, members[1]), signal.SIGSTOP)
        job.until(lambda: job.status.get("suspects"), "the hang")
        send_signal(frozen, signal.SIGCONT)
        train(2, 0)
        before = job.status["round"]
        for pod in members:
            cluster.signal(pod, signal.SIGKILL)
        train(2, before)
        told = goodput.time_spent(ElasticJob.model_validate(job.api.get(job.path)), datetime.now(UTC)).goodput
        return _goodput_by_logs(job), told


def _goodput_by_logs(job):
    """The time of the steps that were kept, as a share of all since the first. One with a pause counts as usual."""
    steps = sorted(s for pod in (job.folder / "steps").iterdir() for s in job.steps(pod.name) if s.rank == 0)
    gaps = [(later, later.time - earlier.time) for earlier, later in pairwise(steps)]
    usual = median(gap for _, gap in gaps)
    kept = {step.number: gap if gap < 10 * usual else usual for step, gap in gaps if step.number <= steps[-1].number}
    return sum(kept.values()) / (time.time() - steps[0].time)
