"""What a change costs a plain Trainer or Lightning script, and what being resized or held costs it in between."""

import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise, product
from statistics import median

from benchmarks.figures import NARROW, WIDE
from benchmarks.table import Table, progress
from benchmarks.training import stalls, steady
from benchmarks.training.jobs import BASELINE, HEARTBEAT_TIMEOUT
from tests.e2e.cluster import Cluster
from tests.support.frameworks import on_cluster
from tests.support.frameworks.same_run import SCRIPTS

# They train without end, and neither evaluate nor save.
COMMANDS = {
    "Trainer": ("with_trainer.py", "max_steps=1000000", 'eval_strategy="no"', 'save_strategy="no"', "logging_steps=50"),
    "Lightning": (
        "with_lightning.py",
        "max_epochs=1000",
        "limit_val_batches=0",
        "log_every_n_steps=50",
        "enable_checkpointing=false",
        "default_checkpoints",
    ),
}
WIDTHS = {"Trainer": 512, "Lightning": 2048}
POLICIES = ("Restart", "Auto")
STEADY_STEPS, SHRUNK_STEPS = 150, 40
PASS_SECONDS = 0.1
HOLDING = {"Trainer": "auto_find_batch_size=true", "Lightning": "reload_dataloaders_every_n_epochs=1000"}
# What is compared with what, each as its contender and its variables.
STEADY = {
    "resized in place, against stock": ((BASELINE, {}), ("Auto", {})),
    "held, against stock": ((BASELINE, {"HELD": 1}), ("Auto", {"HELD": 1})),
    "with its checks, against without": (("Auto", {"WITHOUT_CHECKS": 1}), ("Auto", {})),
}


@contextmanager
def running(framework, contender, pace, variables, **spec):
    cluster = Cluster(BASELINE if contender == BASELINE else "Managed")
    script, *arguments = COMMANDS[framework]
    arguments += [HOLDING[framework]] if "HELD" in variables else []
    variables = {"PET_MONITOR_INTERVAL": 0.1, "SAMPLES": 1006} | variables
    spec |= {} if contender == BASELINE else {"resizePolicy": contender}
    with cluster.undo:
        yield (
            cluster,
            on_cluster.run(cluster, SCRIPTS / script, *arguments, pace=pace, variables=variables, warm=True, **spec),
        )


class Trial(stalls.Trial):
    STEPS_TO_SETTLE = 10


def stalls_of(framework, contender, repeats):
    with running(framework, contender, 0.03, {}, heartbeatTimeoutSeconds=HEARTBEAT_TIMEOUT) as (cluster, job):
        trial, warm = Trial(cluster, job), set()
        for repeat in range(repeats):
            trial.settle(3)
            if contender == "Restart":
                _until_imported(job, warm)
            progress(f"{framework}, {contender}, {repeat + 1} of {repeats}")
            trial.shrink_grow_and_lose_a_node()
        numbers = [step.number for step in job.steps(job.members()[0])]
    repeated = sum(max(0, earlier + 1 - later) for earlier, later in pairwise(numbers))
    return {name: median(seconds) for name, seconds in trial.seconds.items()}, repeated


def _until_imported(job, warm):
    """Waits for each pod's fork server. `warm` remembers the pods, because the line scrolls out of the log's tail."""

    def all_are_warm():
        warm.update(pod for pod in job.members() if "imported ahead." in job.log(pod))
        return warm >= set(job.members())

    job.until(all_are_warm, "the imports", 240)


def measure_stalls(repeats):
    table = Table("Event", BASELINE, *POLICIES)
    for framework in COMMANDS:
        found = {contender: stalls_of(framework, contender, repeats) for contender in (*POLICIES, BASELINE)}
        shortest = min(found[BASELINE][0].values())  # the others sometimes include torchrun's 30 s for a stop
        for event, baseline in found[BASELINE][0].items():
            ours = {contender: found[contender][0][event] for contender in POLICIES}
            cells = (f"{seconds:.2f} s (1/{baseline / seconds:.0f})" for seconds in ours.values())
            table.add(f"{framework}: {event.lower()}", f"{baseline:.1f} s", *cells)
            for contender, seconds in ours.items():
                table.ratio(framework, event, contender, of=seconds, to=shortest, margin=WIDE)
        repeated = found["Auto"][1]
        table.add(f"{framework}: steps repeated", "", "", repeated)
        table.count(framework, "steps repeated", of=repeated)
    yield table


def measure_steady(repeats):
    table = Table("Step", "Baseline", "Ours")
    for framework, (name, pair) in product(COMMANDS, STEADY.items()):
        progress(f"{framework}, {name}")
        runs = [_steps_side_by_side(framework, pair) for _ in range(repeats)]
        excesses = [ours / stock - 1 for stock, ours in runs]
        stock, ours = (f"{median(times) * 1000:.1f} ms" for times in zip(*runs, strict=True))
        comparison = f"{median(excesses):+.1%}; from {min(excesses):+.1%} to {max(excesses):+.1%}"
        table.add(f"{framework}, {name}", stock, f"{ours} ({comparison})")
        table.ratio(framework, name, of=1 + median(excesses), margin=NARROW)
    yield table


def measure_shrunk(repeats):
    """Each pass sleeps, as if a GPU worked, because three nodes would otherwise share two cores."""
    table = Table("Step", "3 nodes of 3", "2 nodes of 3")
    for framework in COMMANDS:
        progress(framework)
        with running(framework, "InPlace", 0, {"PASS_SECONDS": PASS_SECONDS}, heartbeatTimeoutSeconds=30) as (_, job):
            runs = [[_step_on(job, nodes) for nodes in (3, 2)] for _ in range(repeats)]
        full, shrunk = map(median, zip(*runs, strict=True))
        table.add(framework, f"{full * 1000:.0f} ms", f"{shrunk * 1000:.0f} ms ({shrunk / full:.2f} times)")
        table.ratio(framework, of=shrunk, to=full, margin=NARROW)
    yield table


def _step_on(job, nodes):
    job.edit(replicas=nodes)
    pod, since = job.until_training(nodes, timeout=300)[0], time.time()
    job.until(lambda: len(steady.step_times(job, pod, since)) >= SHRUNK_STEPS, "the steps", 120)
    return median(steady.step_times(job, pod, since))


def _steps_side_by_side(framework, pair):
    """The two jobs take turns, as in the benchmark `steady`."""
    with ExitStack() as stack:
        jobs = []
        for turn, (contender, own) in enumerate(pair):
            variables = {"TURN": f"{turn}/2", "WIDTH": WIDTHS[framework]} | steady.KEEP_MEMORY | own
            spec = {"maxNodes": 2, "heartbeatTimeoutSeconds": 30, "pod": {"affinity": None}}
            jobs.append(stack.enter_context(running(framework, contender, 0, variables, **spec))[1])
        pods = {job: job.until_training(2, timeout=300)[0] for job in jobs}
        if "HELD" in variables:  # its fork servers import the framework once, and take both cores meanwhile
            _until_imported(jobs[-1], set())
        since = time.time()
        while min(len(steady.step_times(job, pod, since)) for job, pod in pods.items()) < STEADY_STEPS:
            time.sleep(2)
        return [median(steady.step_times(job, pod, since)) for job, pod in pods.items()]
