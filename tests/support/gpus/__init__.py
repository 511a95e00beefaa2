"""Runs processes on simulated GPUs. `path/` has what goes on their `PYTHONPATH`."""

import os
from pathlib import Path


def variables(folder, python_path=""):
    """Returns the variables that give a process the simulated GPUs. It reports to that folder as it exits."""
    return {
        "PYTHONPATH": f"{Path(__file__).with_name('path')}:{python_path}".rstrip(":"),
        "SIMULATED_GPUS": os.environ["SIMULATED_GPUS"],
        "SIMULATED_GPUS_REPORT": str(folder / "contexts"),
        "TEST_DEVICE": "cuda",
        "ELASTICJOB_NODE_CHECK": "false",  # its process uses all GPUs, and has tests of its own
    }


def assert_each_process_used_only_its_own(folder, processes):
    """That many have exited, each with a context on the GPU of its local rank and on no other."""
    rows = [line.split() for line in (folder / "contexts").read_text().splitlines()]
    assert [contexts for _, *contexts in rows] == [[local_rank] for local_rank, *_ in rows]
    assert len(rows) >= processes
