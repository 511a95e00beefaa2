"""The benchmark `spot`: its options, and its table."""

import argparse
import asyncio
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import NARROW
from benchmarks.spot import plot, traces
from benchmarks.spot.replay import replay
from benchmarks.spot.score import Score
from benchmarks.spot.setups import HELD, OURS, ROOT, SET_UPS
from benchmarks.spot.traces import Trace
from benchmarks.spot.workload import FULL_SIZE
from benchmarks.table import Table, progress

SEED = 1
PLOT, OTHER_PLOT = ROOT / "docs/spot.svg", ROOT / "benchmarks/latest.svg"


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("spot", f"With any of these, it compares no ratio, and draws {OTHER_PLOT.name}.")
    group.add_argument("--trace", type=_read, metavar="FILE", help="rows of milliseconds,add|remove,node")
    group.add_argument("--seed", type=int, default=SEED, help="for the trace, and for the nodes that each loss takes")
    group.add_argument("--minutes", type=_positive, default=traces.MINUTES, help="play at most so much of the trace")
    group.add_argument("--alone", action="store_true", help=f"play it against {OURS} alone")


def measure(options: argparse.Namespace) -> Iterator[Table]:
    whole = options.trace or traces.seeded(options.seed)
    trace = traces.beginning(traces.scaled(whole, FULL_SIZE), 60 * options.minutes)
    names = [OURS] if options.alone else list(SET_UPS)
    scores = {name: asyncio.run(_score_of(name, trace, options.seed)) for name in names}
    is_the_usual = (options.trace, options.seed, options.minutes, options.alone) == (None, SEED, traces.MINUTES, False)
    plot.draw(trace, scores, PLOT if is_the_usual else OTHER_PLOT)

    table = Table("Set-up", "The same run", "Share", "Share while steady", "Steps lost", "Played")
    for name, score in scores.items():
        same = "Yes" if score.is_the_same_run else "No"
        shares = f"{score.share:.1%}", f"{score.steady_share:.1%}"
        table.add(name, same, *shares, score.steps_lost, f"{score.seconds_played:.0f} s")
    ours, alike = scores[OURS], {name: score for name, score in scores.items() if score.is_the_same_run}
    table.count("runs that should be the same and are not", of=len({OURS, HELD}.intersection(names) - alike.keys()))
    if is_the_usual:
        table.count("same runs that are ahead", of=sum(score.share > ours.share for score in alike.values()))
        table.ratio(OURS, of=1 / ours.share, margin=NARROW)  # so that lower is better
    yield table


async def _score_of(name: str, trace: Trace, seed: int) -> Score:
    progress(f"Spot machines: {name}")
    folder = Path(tempfile.mkdtemp(prefix="spot-"))
    async with SET_UPS[name](folder) as setup:
        score = await replay(setup, folder, trace, seed)
    shutil.rmtree(folder)  # after an error, its logs are left
    return score


def _read(file: str) -> Trace:
    try:
        return traces.read(Path(file))
    except traces.TraceError as error:
        raise argparse.ArgumentTypeError(error) from error


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, but found {text!r}")
    return int(text)
