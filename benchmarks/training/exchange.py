"""The exchange in which the ranks compare their states and vote, against gloo's own barrier and all-gather."""

import time
from statistics import median

import torch
import torch.distributed as dist

from benchmarks.figures import WIDE
from benchmarks.table import Table, progress
from elasticjob.training.groups import messages
from tests.support.ranks import on_ranks

SIZES = (8, 64)
CALLS = 20


def _time_in_turns(group, repeats):
    row = torch.zeros(2, dtype=torch.int64)
    rows = list(row.new_empty(group.size, 2))
    calls = (lambda: messages.gather_rows(row), dist.barrier, lambda: dist.all_gather(rows, row))

    def timed(call):
        dist.barrier()
        started = time.monotonic()
        for _ in range(CALLS):
            call()
        dist.barrier()
        return (time.monotonic() - started) / CALLS

    return list(map(median, zip(*([timed(call) for call in calls] for _ in range(repeats)), strict=True)))


def measure(repeats):
    table = Table("Ranks", "The exchange", "gloo's barrier", "gloo's all-gather")
    for size in SIZES:
        progress(f"Exchanging on {size} ranks")
        ours, barrier, _ = seconds = on_ranks(size, _time_in_turns, repeats)[0]
        table.add(size, *(f"{1000 * each:.1f} ms" for each in seconds))
        table.ratio(f"{size} ranks", of=ours, to=barrier, margin=WIDE)
    yield table
