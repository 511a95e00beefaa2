"""Draws a trace, and the samples that each set-up has kept on it."""

from itertools import accumulate
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.spot.score import Curve, Score, limit
from benchmarks.spot.traces import Trace, duration
from benchmarks.spot.workload import FULL_SIZE


def draw(trace: Trace, scores: dict[str, Score], file: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    nodes, samples = figure.subplots(2, sharex=True, height_ratios=(1, 3.5))
    edges = [0, *accumulate(stretch.seconds / 60 for stretch in trace)]
    nodes.stairs([stretch.nodes for stretch in trace], edges, fill=True, color="0.8")
    nodes.set(ylabel="Nodes", ylim=(0, FULL_SIZE), yticks=(0, FULL_SIZE // 2, FULL_SIZE))
    _line(samples, limit(trace), "What the nodes could give", "0.6", ":")
    for number, (name, score) in enumerate(scores.items()):
        run, style = ("the same run", "-") if score.is_the_same_run else ("another run", "--")
        _line(samples, score.curve, f"{name}: {score.share:.0%}, {run}", f"C{number}", style)
    samples.set(xlabel="Minutes", ylabel="Thousands of samples in kept steps", xlim=(0, duration(trace) / 60), ylim=0)
    samples.legend(loc="upper left", frameon=False)
    for axes in (nodes, samples):
        axes.spines[["top", "right"]].set_visible(False)
    figure.align_ylabels()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def _line(axes: Axes, curve: Curve, label: str, color: str, style: str) -> None:
    minutes, thousands = [seconds / 60 for seconds, _ in curve], [samples / 1000 for _, samples in curve]
    axes.plot(minutes, thousands, label=label, color=color, linestyle=style)
