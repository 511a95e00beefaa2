import argparse
import sys
from functools import partial

from benchmarks import laptop, plugin
from benchmarks.controller import idle_jobs, reclaim, rounds, scale, thousands
from benchmarks.sharded import resharding, streams
from benchmarks.training import against_torchft, frameworks, goodput, handover, recovery, stalls, steady, truth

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
    "goodput": goodput.measure,
    "suspects": truth.measure_suspects,
    "true-goodput": truth.measure_goodput,
    "handover": handover.measure,
    "sharded": resharding.measure_stalls,
    "sharded-steady": resharding.measure_steady,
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

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Exits with 1 if a target is missed.")
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
parser.add_argument("--repeats", type=int, default=5)
options = parser.parse_args()

missed = []
for name in options.only:
    for table in BENCHMARKS[name](options.repeats):
        print(f"\n{table}\n", flush=True)
        missed += table.missed
sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
