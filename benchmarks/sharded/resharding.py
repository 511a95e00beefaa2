"""FSDP2 with the library, against scripts that restart from `torch.distributed.checkpoint`.

A step takes more than a second here, so a stall is the longest gap between two steps less one usual step.
"""

import signal
import time
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.figures import NARROW, WIDE
from benchmarks.table import Table, progress
from benchmarks.training.jobs import CONTENDERS, running
from benchmarks.training.stalls import Trial, worker_process
from tests.support.processes import send_signal

SCRIPT = Path(__file__).with_name("train.py")
STATE_BYTES = 10**9
STEPS_BETWEEN_COPIES = 10
TURN_SECONDS = 0.5
SLOW_STATE_BYTES, SLOW_RATE = 24 * 10**6, "300mbit"


@contextmanager
def trial_of(contender, env=None, **spec):
    options = {"script": SCRIPT, "minNodes": 2, "heartbeatTimeoutSeconds": 5}
    with running(contender, {"STATE_BYTES": STATE_BYTES} | (env or {}), **options | spec) as (cluster, job):
        yield ShardedTrial(cluster, job)


class ShardedTrial(Trial):
    STEPS_TO_SETTLE = 3

    def __init__(self, cluster, job):
        super().__init__(cluster, job)
        self.peaks = {}

    @contextmanager
    def event(self, name):
        survivor, started = self.job.members()[0], time.time()
        yield
        gaps = [b.time - a.time for a, b in pairwise(self.job.steps(survivor)) if b.time > started]
        self.record(name, max(gaps) - median(gaps[-3:]))

    def take_steps(self, count):
        first = self.job.members()[0]
        start = len(self.job.steps(first))
        self.job.until(lambda: len(self.job.steps(first)) > start + count, "steps", 600)

    @contextmanager
    def peak(self, name):
        """Records the first rank's peak of resident memory, in bytes."""
        process = Path("/proc", str(worker_process(self.cluster, self.job, self.job.members()[0])))
        (process / "clear_refs").write_text("5")
        yield
        lines = (process / "status").read_text().splitlines()
        self.peaks[name] = 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def measure_stalls(repeats):
    found = {}
    for contender in reversed(CONTENDERS):
        with trial_of(contender) as trial:
            for repeat in range(repeats):
                trial.settle(3)
                progress(f"{contender}, {repeat + 1} of {repeats}")
                trial.shrink_grow_and_lose_a_node()
        found[contender] = {name: median(seconds) for name, seconds in trial.seconds.items()}
    table = Table("Stall", *CONTENDERS)
    for name in found["Library"]:
        stock, managed, ours = (found[contender][name] for contender in CONTENDERS)
        ratios = f"{ours:.2f} s (1/{stock / ours:.1f} and 1/{managed / ours:.1f})"
        table.add(name, f"{stock:.1f} s", f"{managed:.1f} s", ratios)
        table.ratio(name, "against Torchrun", of=ours, to=stock, margin=WIDE)
        table.ratio(name, "against Managed", of=ours, to=managed, margin=WIDE)
    yield table


@contextmanager
def side_by_side(env=None):
    """The plain job and the library's. They would not both fit on the cores, so one is frozen while the other steps."""
    patient = {"heartbeatTimeoutSeconds": 600, "pod": {"affinity": None}}
    with trial_of("Managed", env, **patient) as plain, trial_of("Library", env, **patient) as ours:
        for trial in (plain, ours):
            trial.job.until_training(3, timeout=240)
        yield plain, ours


def measure_steady(repeats):
    """The jobs take short turns, which cancels the drift in the machine's speed."""
    count = repeats * STEPS_BETWEEN_COPIES
    with side_by_side() as (plain, ours):
        turns, since = {plain: [], ours: []}, time.time()
        pids, firsts = ({trial: find(trial) for trial in turns} for find in (_workers, lambda t: t.job.members()[0]))

        def step_ends(trial):
            """On a clock that runs only in the job's own turns. The first steps were slowed by the other job."""
            ends = [step.time for step in trial.job.steps(firsts[trial]) if step.time > since][1:]
            return [sum(min(end, stop) - start for start, stop in turns[trial] if start < end) for end in ends]

        while min(len(step_ends(trial)) for trial in turns) <= count:
            for trial, other in ((plain, ours), (ours, plain)):
                with _paused(pids[other]):
                    start = time.time()
                    time.sleep(TURN_SECONDS)
                    turns[trial].append((start, time.time()))
        marks = {trial: step_ends(trial)[: count + 1 : STEPS_BETWEEN_COPIES] for trial in turns}
    times = {trial: [(b - a) / STEPS_BETWEEN_COPIES for a, b in pairwise(ends)] for trial, ends in marks.items()}
    excesses = [b / a - 1 for a, b in zip(times[plain], times[ours], strict=True)]
    spread = f"{median(excesses):+.1%}; from {min(excesses):+.1%} to {max(excesses):+.1%}"
    table = Table("With the copies kept", "Without the library", "With it")
    cells = f"{median(times[plain]):.2f} s", f"{median(times[ours]):.2f} s ({spread})"
    table.add("Mean step on 3 nodes", *cells)
    table.ratio("step", of=1 + median(excesses), margin=NARROW)
    yield table


def measure_slow_link(repeats):
    """The link sets the pace, so the jobs need not run side by side. The first steps let the lag adapt."""
    means = {}
    for contender in ("Managed", "Library"):
        with trial_of(contender, {"STATE_BYTES": SLOW_STATE_BYTES}, maxNodes=2) as trial, ExitStack() as limits:
            for pod in (members := trial.job.until_training(2, timeout=240)):
                limits.enter_context(trial.cluster.limited(trial.job.node_of(pod), SLOW_RATE))
            trial.take_steps(STEPS_BETWEEN_COPIES * (4 if contender == "Library" else 1))
            trial.take_steps(count := 3 * repeats * STEPS_BETWEEN_COPIES)
            steps = trial.job.steps(members[0])
        means[contender] = (steps[-1].time - steps[-1 - count].time) / count
    plain, ours = means.values()
    table = Table(f"Over links of {SLOW_RATE}", "Without the library", "With it")
    table.add("Mean step on 2 nodes", f"{plain:.3f} s", f"{ours:.3f} s ({ours / plain - 1:+.1%})")
    table.ratio("step", of=ours, to=plain, margin=NARROW)
    yield table


def measure_memory(repeats):
    """malloc is made to return each freed tensor. By default it keeps several shards' worth, which differs by run."""
    with side_by_side({"MALLOC_MMAP_THRESHOLD_": 1 << 20}) as (plain, ours):
        for trial, other in ((plain, ours), (ours, plain)):
            steps = STEPS_BETWEEN_COPIES + 1 if trial is ours else 2
            with _paused(_workers(other)):
                trial.take_steps(steps)  # the first copies have no moments yet
                with trial.peak(3):
                    trial.take_steps(steps)
                with trial.peak("change") if trial is ours else nullcontext():
                    trial.job.edit(replicas=2)
                    trial.settle(2)
                with trial.peak(2):
                    trial.take_steps(steps)
    table = Table("A rank's peak memory", "Without the library", "With it")
    for name, key, nodes in (("On 2 nodes", 2, 2), ("On 3 nodes", 3, 3), ("From 3 nodes to 2", "change", 2)):
        without, shards = plain.peaks[nodes], (ours.peaks[key] - plain.peaks[nodes]) / (STATE_BYTES / nodes)
        cells = f"{without >> 20} MiB", f"{ours.peaks[key] >> 20} MiB (+{shards:.2f} shards)"
        table.add(name, *cells)
        table.ratio(name, of=ours.peaks[key], to=without, margin=NARROW)
    yield table


def _workers(trial):
    """Its training processes. If only those are paused, its agents see no loss."""
    return [worker_process(trial.cluster, trial.job, pod) for pod in trial.job.members()]


@contextmanager
def _paused(pids):
    send_signal(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        send_signal(pids, signal.SIGCONT)
