"""Traces of how many nodes a job has: seeded or read from a file, and then scaled down and cut to length."""

import random
import re
from collections.abc import Iterable
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

# The figures of Bamboo's trace of EC2's P3 machines: traces/p3-trace.csv in uclasystem/bamboo.
PEAK, MEAN, SHARE_AT_PEAK = 32, 24, 0.21
MINUTES_PER_LOSS, MEDIAN_LOSS = 9, 2
_NODES_AT_ONCE = {1: 39, 2: 13, 3: 15, 4: 7, 5: 1, 6: 4}  # and how many of its losses took that many
MINUTES = 90  # of a seeded trace
_ROW = re.compile(r"(\d+)\s*,\s*(add|remove)\s*,\s*([^,]+)")


class Stretch(NamedTuple):
    """The time from one change to the next."""

    seconds: float
    nodes: int


Trace = list[Stretch]


class TraceError(ValueError):
    """A file is not a trace."""


def duration(trace: Trace) -> float:
    return sum(stretch.seconds for stretch in trace)


def node_seconds(trace: Trace) -> float:
    return sum(seconds * nodes for seconds, nodes in trace)


def seeded(seed: int) -> Trace:
    """Draws traces until one has the figures above, which so short a one would seldom have by chance."""
    generator = random.Random(seed)
    while not _is_typical(trace := _draw(generator)):
        pass
    return trace


def _draw(generator: random.Random) -> Trace:
    """Arrivals are as frequent and as large as losses, but stop at the peak."""
    changes = round(MINUTES / MINUTES_PER_LOSS)
    minutes = generator.sample(range(1, MINUTES), 2 * changes)
    counts = generator.choices([*_NODES_AT_ONCE], [*_NODES_AT_ONCE.values()], k=2 * changes)
    stretches, since, nodes = [], 0, MEAN
    for minute, count, sign in sorted(zip(minutes, counts, [1, -1] * changes, strict=True)):
        stretches.append(Stretch(60 * (minute - since), nodes))
        since, nodes = minute, max(1, min(PEAK, nodes + sign * count))
    return [*stretches, Stretch(60 * (MINUTES - since), nodes)]


def _is_typical(trace: Trace) -> bool:
    losses = (before.nodes - after.nodes for before, after in pairwise(trace) if after.nodes < before.nodes)
    return (
        abs(node_seconds(trace) / (60 * MINUTES) - MEAN) < 0.25
        and abs(sum(seconds for seconds, nodes in trace if nodes == PEAK) / (60 * MINUTES) - SHARE_AT_PEAK) < 0.01
        and median(losses) == MEDIAN_LOSS
        and abs(trace[-1].nodes - trace[0].nodes) <= MEDIAN_LOSS  # or it could be a decline with few arrivals
    )


def read(file: Path) -> Trace:
    """Reads rows of `milliseconds,add|remove,node`. The trace lasts from the first row to the last."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise TraceError(f"{file} can't be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TraceError(f"{file} is not text in UTF-8.") from error
    present, sizes = set[str](), dict[int, int]()
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line:
            continue
        place = f"{file}, line {number}"
        if not (row := _ROW.fullmatch(line)):
            raise TraceError(f"{place}: expected `milliseconds,add|remove,node`, but found {line[:80]!r}.")
        milliseconds, is_added, node = int(row[1]), row[2] == "add", row[3]
        if milliseconds < next(reversed(sizes), 0):
            raise TraceError(f"{place}: its time is before that of the row above.")
        if is_added == (node in present):
            raise TraceError(f"{place}: {node} is {'there already' if is_added else 'not there'}.")
        present ^= {node}
        sizes[milliseconds] = len(present)
    trace = _merged(Stretch((end - start) / 1000, sizes[start]) for start, end in pairwise(sizes))
    if not node_seconds(trace):
        raise TraceError(f"{file} has no time with a node. A trace ends at its last row.")
    return trace


def scaled(trace: Trace, peak: int) -> Trace:
    """Scales each size to the nearest whole one, for that peak. Only a time with no nodes is left with none."""
    factor = peak / max(stretch.nodes for stretch in trace)
    return _merged(Stretch(seconds, nodes and max(1, int(nodes * factor + 0.5))) for seconds, nodes in trace)


def beginning(trace: Trace, seconds: float) -> Trace:
    """Returns the first so many seconds."""
    kept = []
    for stretch in trace:
        if seconds > 0:
            kept.append(Stretch(min(seconds, stretch.seconds), stretch.nodes))
        seconds -= stretch.seconds
    return kept


def _merged(stretches: Iterable[Stretch]) -> Trace:
    return [Stretch(duration(list(alike)), nodes) for nodes, alike in groupby(stretches, lambda s: s.nodes)]
