"""Whether bad numbers are traced to the right machine and to no other, and what the checks for them cost.

The jobs run on local agents under the real rules, where each pod is a machine.
"""

import json
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import count, cycle, islice, pairwise, product
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.figures import NARROW, WIDE
from benchmarks.table import Table, progress
from benchmarks.training import frameworks, steady
from tests.support import gpus
from tests.support.frameworks.same_run import SCRIPTS, observed, run_stock
from tests.support.jobs.local import local_job

STEPS, HEALTHY_STEPS, HEALTHY_RUNS = 30, 60, 20
ON_CPUS, ON_GPUS = DEVICES = "CPUs", "simulated GPUs"
COMMANDS = {"Library": ("with_library.py",)} | frameworks.COMMANDS
WIDTHS = {"Library": frameworks.WIDTHS["Lightning"]} | frameworks.WIDTHS
SET_UPS = list(product(COMMANDS, DEVICES))
# With one flipped bit for each set-up, these make twenty.
BAD_GRADIENTS = {"Library": ("nan", "inf", "nan"), "Trainer": ("nan", "inf"), "Lightning": ("inf", "nan")}
FLOAT16 = {  # neither framework has it on CPUs
    ("Library", ON_CPUS): ["fp16"],
    ("Library", ON_GPUS): ["fp16"],
    ("Trainer", ON_GPUS): ["fp16=true"],
    ("Lightning", ON_GPUS): ['precision="16-mixed"'],
}


def _command(script, steps, *more):
    name, *words = COMMANDS[script]
    return [str(SCRIPTS / name), *words, "dropout", f"max_steps={steps}", *more]


def _variables(folder, devices):
    return gpus.variables(folder, observed(folder)["PYTHONPATH"]) if devices == ON_GPUS else {}


@contextmanager
def _running(command, devices, variables, **spec):
    with tempfile.TemporaryDirectory() as name:
        own = observed(folder := Path(name), **_variables(folder, devices), **variables)
        words = [sys.executable, "-m", "torch.distributed.run", *command]
        with local_job(folder, own, words, heartbeatTimeoutSeconds=60, **spec) as job:
            yield job


def _until_ended(job):
    job.until(lambda: job.status.get("completionTime") and not job.running_pods, "the job's end", 600)
    return job.status


def measure_faults(_):
    table, draw = Table("Script", "Faults", "The right machine", "Off stock's weights by"), random.Random(0)
    for script, devices in SET_UPS:
        progress(f"{script} on {devices}")
        command, faults = _command(script, STEPS), list(_draw_faults(draw, BAD_GRADIENTS[script]))
        right, weights = _inflict(command, devices, faults)
        right += _inflict(command, devices, list(_draw_faults(draw, ["flip"])))[0]
        with tempfile.TemporaryDirectory() as name:
            run_stock(folder := Path(name), command, 3, **_variables(folder, devices))
            pairs = zip(weights, torch.load(folder / "weights.pt"), strict=True)
        difference = float(torch.stack([(ours - stock).abs().max() for ours, stock in pairs]).max())
        table.add(f"{script} on {devices}", len(faults) + 1, right, f"{difference:.0e}")
        table.count(script, devices, "not traced", of=len(faults) + 1 - right)
        table.count(script, devices, "other weights", of=difference != 0)
    yield table


def _draw_faults(draw, kinds):
    """Yields faults for `faults.py`, each on a pod that trains by then."""
    pods, new = [0, 1, 2], count(3)
    for kind, step in zip(kinds, sorted(draw.sample(range(2, STEPS - 2, 3), len(kinds))), strict=True):
        pods.remove(pod := draw.choice(pods))
        pods.append(next(new))
        yield kind, pod, step, draw.randrange(10**6), draw.randrange(8, 28)


def _inflict(command, devices, faults):
    """Returns how many of the faults the job has traced, or 0 if it has blamed another machine, and its weights."""
    with _running(command, devices, {"SPOILED": json.dumps(faults)}, minNodes=3, maxNodes=3) as job:
        status = _until_ended(job)
        assert (status["state"], status["failures"]) == ("Succeeded", 0), job.explain()
        machines = [*status["faultyNodes"], *(drift["nodeName"] for drift in status.get("drifts", []))]
        named = {int(machine.rpartition("-")[2]) for machine in machines}
        return len(named) * (named <= {pod for _, pod, *_ in faults}), torch.load(job.folder / "weights.pt")


def measure_false_alarms(_):
    results = {set_up: [] for set_up in SET_UPS}
    for seed, (script, devices) in enumerate(islice(cycle(SET_UPS), HEALTHY_RUNS)):
        progress(f"{script} on {devices}, run {seed + 1} of {HEALTHY_RUNS}")
        command = _command(script, HEALTHY_STEPS, *FLOAT16.get((script, devices), ()))
        with _running(command, devices, {"SPIKES": str(seed)}, minNodes=2, maxNodes=2) as job:
            status = _until_ended(job)
            if is_alarm := {entry["verdict"] for entry in status["history"]} - {"FrameworkFound"} != {"Succeeded"}:
                progress(job.explain())
            updates = max(step.number for step in job.steps(status["workers"][0]["name"]))
            results[script, devices].append((HEALTHY_STEPS - updates, is_alarm))
    table = Table("Script", "Runs", "Steps that overflowed", "Alarms")
    for (script, devices), runs in results.items():
        overflows, alarms = map(sum, zip(*runs, strict=True))
        assert bool(overflows) == ((script, devices) in FLOAT16)
        table.add(f"{script} on {devices}", len(runs), overflows, alarms)
        table.count(script, devices, of=alarms)
    yield table


def measure_checks(_):
    """The checks are timed inside the processes, since two jobs' steps differ by more than they cost."""
    table = Table("Script", "Step", "The checks", "More")
    for script in COMMANDS:
        progress(script)
        variables = {"TIMES_CHECKS": 1, "WIDTH": WIDTHS[script], "SAMPLES": 1006} | steady.KEEP_MEMORY
        variables = {name: str(value) for name, value in variables.items()}
        with _running(_command(script, 400), ON_CPUS, variables, minNodes=2, maxNodes=2) as job:
            status = _until_ended(job)
            assert (status["state"], status["resizedBy"]) == ("Succeeded", "InPlace"), job.explain()
            step, checks = map(mean, zip(*map(_mean_times, job.folder.glob("check-times-*")), strict=True))
        table.add(script, f"{step * 1000:.1f} ms", f"{checks * 1000:.2f} ms", f"{checks / (step - checks):+.2%}")
        table.ratio(script, of=step, to=step - checks, margin=NARROW / 5)
    yield table


def _mean_times(file):
    """Returns the seconds of a step, and of its checks, once the process has settled."""
    rows = [list(map(float, line.split())) for line in file.read_text().splitlines()[20:]]
    return [(last - first) / (len(rows) - 1) for first, last in zip(rows[0], rows[-1], strict=True)]


def measure_node_check(repeats):
    table = Table("Script", "Time", "Without the check", "With it")
    for script, devices in SET_UPS:
        progress(f"{script} on {devices}")
        without, checked = (_growths(script, devices, is_on, repeats) for is_on in (False, True))
        for name, baseline, ours in zip(("Until it trains", "The others' longest step"), without, checked, strict=True):
            table.add(f"{script} on {devices}", name, f"{baseline:.2f} s", f"{ours:.2f} s")
            table.ratio(script, devices, name, of=ours, to=baseline, margin=WIDE)
    yield table


def _growths(script, devices, is_checked, repeats):
    """Returns how long a new node takes until its first step, and the others' longest step before it joins."""
    spec, found = {"minNodes": 2, "maxNodes": 3, "replicas": 2, "nodeCheck": is_checked}, []
    with _running(_command(script, 10**6), devices, {}, **spec) as job:
        job.order("pace", "0.1")
        for _ in range(repeats):
            job.edit(replicas=2)
            old = job.until_training(2)
            job.until(lambda: len(job.running_pods) == 2, "the last pod's end")
            since = time.time()
            job.edit(replicas=3)
            (new,) = set(job.until_training(3)) - set(old)
            assert "node check" not in job.log(new)  # it has neither failed nor been unable to tell
            meanwhile = [step.time for step in job.steps(old[0]) if step.time > since and step.world == 2]
            first = next(step.time for step in job.steps(new) if step.time > since)
            found.append((first - since, max(later - earlier for earlier, later in pairwise(meanwhile))))
    return list(map(median, zip(*found, strict=True)))
