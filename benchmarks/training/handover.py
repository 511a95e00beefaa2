"""Bringing a newcomer up to date. Two processes, over loopback."""

import multiprocessing
import os
import re
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.figures import NARROW
from benchmarks.table import Table, progress

SIZES = {"100 MB": 10**8, "1 GB": 10**9}
LAYERS = 24


def _peak_mebibytes():
    """Since the last call."""
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def _rank(rank, size, repeats, folder, results):
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    import elasticjob
    from elasticjob.training.sync import handover

    def timed(action, *arguments):
        dist.barrier()
        started = time.monotonic()
        action(*arguments)
        dist.barrier()
        return time.monotonic() - started

    def train():
        ddp = DistributedDataParallel(model)
        for _ in range(2):
            optimizer.zero_grad()
            ddp(torch.randn(8, width)).sum().backward()
            optimizer.step()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    width = round((size / 3 / 4 / LAYERS) ** 0.5)  # Adam has two moments for each float
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))
    optimizer = torch.optim.Adam(model.parameters())
    replica = elasticjob.State(model=model, optimizer=optimizer)._replica
    train()
    training_peak = _peak_mebibytes()
    replica.roll_back()

    ours, peaks = [], []
    for _ in range(repeats):
        replica.begin(1)
        if rank == 1:
            replica.round = None
            optimizer.state.clear()  # as in a new process
        _peak_mebibytes()
        ours.append(timed(handover.synchronize, replica, None, 0, None))
        peaks.append(_peak_mebibytes())
    results.put((median(ours), max(peaks) / training_peak))
    dist.destroy_process_group()


def measure(repeats):
    table = Table("State", "Hand-over", "Peak memory over training's")
    processes = multiprocessing.get_context("spawn")
    for name, size in SIZES.items():
        progress(f"Handing over {name}")
        with tempfile.TemporaryDirectory() as folder:
            results = processes.Queue()
            ranks = [processes.Process(target=_rank, args=(rank, size, repeats, folder, results)) for rank in range(2)]
            for rank in ranks:
                rank.start()
            ours, memory = map(max, zip(*(results.get(timeout=300) for _ in ranks), strict=True))
            for rank in ranks:
                rank.join()
        table.add(name, f"{ours:.2f} s", f"{memory:.2f}x")
        table.ratio(name, "memory", of=memory, margin=NARROW)
    yield table
