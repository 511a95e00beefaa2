"""How long each kind of fault stalls a job that uses the library and has the default settings."""

import multiprocessing
import signal
import time
from contextlib import contextmanager
from statistics import median

from benchmarks.figures import WIDE
from benchmarks.table import Table, progress
from benchmarks.training.jobs import running
from benchmarks.training.stalls import Trial

TIMEOUT = 10
WEBHOOK_SECONDS = 8
OVERLOAD_SECONDS, BUSY_PROCESSES = 600, 8


@contextmanager
def _trial():
    with running("Library", {"WORK": 0.06}, heartbeatTimeoutSeconds=TIMEOUT, failurePolicy={}) as (cluster, job):
        trial = Trial(cluster, job)
        trial.settle(3)
        yield trial


def _inflict_faults(trial):
    cluster, job = trial.cluster, trial.job
    with trial.change("shrink", 2):
        job.edit(replicas=2)
    job.edit(replicas=3)
    trial.settle(3)
    with trial.change("deleted", 3):
        cluster.delete_pod(job, job.members()[-1])
    with cluster.slow_webhook(job, WEBHOOK_SECONDS), trial.change("webhook", 3):
        cluster.delete_pod(job, job.members()[-1])
    trial.lose_nodes()
    with cluster.link_broken(job, *job.members()[1:]), trial.change("link", 3):
        pass


def _kill_containers(trial):
    """Each is on another machine than the last, or the job would move off that one."""
    for number in range(3):
        with trial.change(f"killed {number}", 2):
            trial.cluster.signal(trial.job.members()[1], signal.SIGKILL)
        trial.settle(3)
    assert trial.job.status["failures"] == 3


def measure(repeats):
    with _trial() as trial:
        for repeat in range(repeats):
            progress(f"Recovery, {repeat + 1} of {repeats}")
            _inflict_faults(trial)
        _kill_containers(trial)
    found = {name: median(seconds) for name, seconds in trial.seconds.items()}
    table = Table("Event", "Stall")
    kills = [found[f"killed {number}"] for number in range(3)]
    table.add("A planned shrink", f"{found['shrink']:.2f} s")
    table.add("A pod is deleted", f"{found['deleted']:.2f} s")
    for name, event, seconds, baseline in (
        ("frozen", "A node is frozen", [found["Node frozen"]], TIMEOUT),
        ("cut", "A node is cut off", [found["Node cut"]], TIMEOUT),
        ("killed", "A container is killed, three times running", kills, found["shrink"]),
        ("link", "The link between two nodes breaks", [found["link"]], TIMEOUT),
        (
            "webhook",
            f"A pod is deleted while a webhook takes {WEBHOOK_SECONDS} s",
            [found["webhook"]],
            found["deleted"],
        ),
    ):
        table.add(event, ", ".join(f"{s:.2f} s" for s in seconds))
        table.ratio(name, of=max(seconds), to=baseline, margin=WIDE)
    yield table


def _spin():
    while True:
        pass


def measure_overload(_repeats):
    with _trial() as trial, multiprocessing.get_context("spawn").Pool(BUSY_PROCESSES) as pool:
        progress(f"Overloading every core for {OVERLOAD_SECONDS} s")
        for _ in range(BUSY_PROCESSES):
            pool.apply_async(_spin)
        before = trial.job.total_steps()
        time.sleep(OVERLOAD_SECONDS)
        steps, counted = (trial.job.total_steps() - before) // 3, trial.job.counters()
        set_aside = len(trial.job.events("NodeSetAside") + trial.job.events("LinkBroken"))
    table = Table("No fault", "Steps", "Evictions", "Failures", "Times set aside")
    cells = steps, counted["evictions"], counted["failures"], set_aside
    table.add(f"{OVERLOAD_SECONDS} s beside {BUSY_PROCESSES} busy processes", *cells)
    for name, number in counted.items():
        table.count(name, of=number)
    yield table
