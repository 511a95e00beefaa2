"""How much of an undisturbed run's work gets done when a node is lost every 30 seconds."""

import time

import matplotlib.pyplot as plt

from benchmarks.figures import NARROW, USUAL
from benchmarks.table import Table, progress
from benchmarks.training import jobs, torchft_job
from tests.support.api import ROOT

CALM, PERIOD, OUTAGE, FAULTS = 20, 30, 10, 3
END = CALM + FAULTS * PERIOD
SAVE_EVERY = 20  # steps, which is about 2 seconds: far more often than a real model could
PLOT = ROOT / "docs/goodput.svg"
LABELS = {
    "Torchrun": "Stock torchrun, with eviction",
    "Managed": "Managed launcher",
    "torchft": "torchft",
    "Library": "In-script library",
    "Spare": "In-script library, with a spare",
}
SYSTEM_NODE = "node2"  # a fourth machine for the spare. It is never cut, because etcd may be there


def running(contender):
    env = {"WORK": 0.3, "SAVE_EVERY": SAVE_EVERY}
    if contender == "torchft":
        return torchft_job.running(env, 3, join_timeout=0.4, timeout=1, heartbeat_timeout=jobs.HEARTBEAT_TIMEOUT)
    if contender == "Spare":
        return jobs.running("Library", env, spares=1, pod={"tolerations": [{"key": "pool", "operator": "Exists"}]})
    return jobs.running(contender, env)


def curve_of(contender):
    """Seconds and steps since the start, on the first member."""
    progress(f"Goodput of {contender}")
    with running(contender) as (cluster, job):
        survivor, *others = job.until_training(3, timeout=240)
        nodes = [job.node_of(pod) for pod in others]
        if contender == "Spare":
            cluster.undo.callback(cluster.lend, SYSTEM_NODE, room=False)
            cluster.lend(SYSTEM_NODE)
        started = time.time()
        for fault in range(FAULTS):
            time.sleep(started + CALM + fault * PERIOD - time.time())
            in_use = set(map(job.node_of, job.members()))
            with cluster.cut(next(node for node in (nodes * 2)[fault % 2 :] if node in in_use)):
                time.sleep(OUTAGE)
        time.sleep(started + END - time.time())
        steps = [step for step in job.steps(survivor) if 0 <= step.time - started <= END]
    curve = [(step.time - started, step.number - steps[0].number) for step in steps]
    progress(f"  {goodput(curve):.1%}")
    return curve


def goodput(curve):
    """Useful steps during the faults, over those that the calm start's pace would have given."""
    calm_seconds, calm_steps = max(point for point in curve if point[0] < CALM)
    return (curve[-1][1] - calm_steps) / (calm_steps / calm_seconds * (END - calm_seconds))


def draw(curves):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for fault in range(FAULTS):
        start = CALM + fault * PERIOD
        axes.axvspan(start, start + OUTAGE, color="0.92", label=None if fault else "A node's link is cut")
    for name, curve in curves.items():
        # Held level until the next step, so that a stall is flat and repeated work is a drop.
        axes.step(*zip(*curve, strict=True), where="post", label=f"{LABELS[name]}: {goodput(curve):.0%} goodput")
    axes.set(xlabel="Seconds", ylabel="Steps", xlim=(0, END), ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


def measure(repeats):
    curves = {contender: curve_of(contender) for contender in reversed(LABELS)}
    draw(curves)
    table = Table("", *curves)
    cells = (f"{goodput(curve):.0%}" for curve in curves.values())
    table.add("Goodput", *cells)
    for contender, margin in (("Managed", USUAL), ("Library", USUAL), ("Spare", NARROW)):
        table.ratio(contender, of=1 / goodput(curves[contender]), margin=margin)  # so that lower is better
    yield table
