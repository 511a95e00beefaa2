import argparse
import json
import sys
from functools import partial
from pathlib import Path

from benchmarks import laptop, plugin
from benchmarks.controller import idle_jobs, reclaim, rounds, scale, thousands
from benchmarks.figures import failures, name_of
from benchmarks.sharded import resharding, streams
from benchmarks.spot import benchmark as spot
from benchmarks.training import (
    against_torchft,
    bad_machines,
    checkpoints,
    exchange,
    frameworks,
    goodput,
    handover,
    recovery,
    stalls,
    steady,
    truth,
)

ACCEPTED, LATEST = (Path(__file__).with_name(name) for name in ("accepted.json", "latest.json"))
BENCHMARKS = {
    "resizes": partial(stalls.measure, stalls.Trial.resize),
    "faults": partial(stalls.measure, stalls.Trial.inflict_faults),
    "torchft-resizes": against_torchft.measure_resizes,
    "torchft-large": against_torchft.measure_large_growth,
    "torchft-faults": against_torchft.measure_faults,
    "recovery": recovery.measure,
    "overload": recovery.measure_overload,
    "steady": steady.measure,
    "frameworks": frameworks.measure_stalls,
    "frameworks-steady": frameworks.measure_steady,
    "frameworks-shrunk": frameworks.measure_shrunk,
    "checkpoints": checkpoints.measure,
    "goodput": goodput.measure,
    "spot": lambda _: spot.measure(options),
    "suspects": truth.measure_suspects,
    "true-goodput": truth.measure_goodput,
    "bad-machines": bad_machines.measure_faults,
    "false-alarms": bad_machines.measure_false_alarms,
    "number-checks": bad_machines.measure_checks,
    "node-check": bad_machines.measure_node_check,
    "exchange": exchange.measure,
    "handover": handover.measure,
    "sharded": resharding.measure_stalls,
    "sharded-steady": resharding.measure_steady,
    "sharded-slow-link": resharding.measure_slow_link,
    "sharded-memory": resharding.measure_memory,
    "streams": streams.measure,
    "reclaim": reclaim.measure,
    "rounds": rounds.measure,
    "failover": scale.measure_failover,
    "scale": scale.measure_scale,
    "plugin": plugin.measure,
    "rehearsal": laptop.measure_rehearsal,
    "folder": laptop.measure_folder,
    "polling": idle_jobs.measure_polling,
    # The cluster takes minutes to clear up after the first of these, and can't be used after the second.
    "fleet": idle_jobs.measure,
    "thousands": thousands.measure,
}


def write(file, values):
    file.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")


def run(benchmarks, repeats, accepted):
    """Returns the figures by name. It writes them after each table, so that an error loses none."""
    figures, latest = {}, {"ratios": {}, "counts": {}}
    write(LATEST, latest)
    for benchmark in benchmarks:
        for table in BENCHMARKS[benchmark](repeats):
            print(f"\n{table}\n")
            for parts, figure in table.figures.items():
                figures[name := name_of(benchmark, *parts)] = figure
                is_count = figure.margin is None
                latest["counts" if is_count else "ratios"][name] = value = round(figure.value, 5)
                print(f"{name}: {value} (accepted: {0 if is_count else accepted.get(name, 'none yet')})", flush=True)
            write(LATEST, latest)
    for name in accepted:
        if name.partition("/")[0] in benchmarks and name not in figures:
            print(f"{name} is in {ACCEPTED.name}, but was not measured.")
    return figures


parser = argparse.ArgumentParser(
    prog="python -m benchmarks", description="Exits with 1 if a ratio has become worse, or a count is not zero."
)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
parser.add_argument("--repeats", type=int, default=5)
parser.add_argument("--accept", action="store_true", help="run nothing, and accept the ratios of the latest run")
spot.add_options(parser)
options = parser.parse_args()

accepted = json.loads(ACCEPTED.read_text())
if not options.accept:
    sys.exit("\n".join(failures(run(options.only, options.repeats, accepted), accepted)) or 0)
if not LATEST.exists():
    parser.error("there is no run to accept")
ratios = json.loads(LATEST.read_text())["ratios"]
write(ACCEPTED, accepted | {name: ratio for name, ratio in ratios.items() if name.partition("/")[0] in options.only})
