"""Plays a trace against one set-up.

A faster clock would make each stall and each start count many times over, and a node would be lost again before it had
imported torch. So every change is played in real time, until the job is steady. The rest of that stretch is skipped,
and counted at the pace that the job then has.
"""

import asyncio
import random
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.spot import steps
from benchmarks.spot.score import Played, Score, score
from benchmarks.spot.setups import SetUp
from benchmarks.spot.traces import Stretch, Trace
from benchmarks.spot.workload import FULL_SIZE
from benchmarks.table import progress

_PATIENCE, _POLL = 600, 0.1  # seconds


async def replay(setup: SetUp, folder: Path, trace: Trace, seed: int) -> Score:
    """The trace begins once the job trains at its full size. The seed picks the nodes that each loss takes."""
    (log := folder / "steps").touch()
    await setup.resize(FULL_SIZE, lost=[])
    await _until_steady(setup, log, Stretch(float("inf"), FULL_SIZE), time.monotonic())
    played, generator = [], random.Random(seed)
    for stretch in trace:
        start, nodes = time.monotonic(), setup.nodes()
        await setup.resize(stretch.nodes, lost=generator.sample(nodes, max(0, len(nodes) - stretch.nodes)))
        played.append(part := await _until_steady(setup, log, stretch, start))
        progress(
            f"  {len(nodes)} nodes to {stretch.nodes}: played {part.seconds:.0f} s of {stretch.seconds:.0f},"
            f" and then {part.pace:.1f} samples a second"
        )
    return score(trace, played, steps.parse(log.read_text()))


async def _until_steady(setup: SetUp, log: Path, stretch: Stretch, start: float) -> Played:
    since, read_new_steps = start, _follow(log)
    while (now := time.monotonic()) < start + stretch.seconds:
        if setup.waits_for_nodes():
            return Played(start, now, pace=0)
        if not setup.is_ready():
            since = now
        elif pace := steps.steady_pace(read_new_steps(), stretch.nodes, since):
            return Played(start, now, pace)
        if now > start + _PATIENCE:
            raise TimeoutError(f"There are no steady steps on {stretch.nodes} nodes. The logs are in {log.parent}.")
        await asyncio.sleep(_POLL)
    return Played(start, start + stretch.seconds, pace=0)


def _follow(log: Path) -> Callable[[], list[steps.Step]]:
    """Leaves out what the log has now, because parsing all of it at each poll would take a core from the job."""
    known = log.read_bytes().rfind(b"\n") + 1
    return lambda: steps.parse(log.read_bytes()[known:].decode())
