"""Loads `backend.cpp`, and reads what it counts."""

import atexit
import ctypes
import os
from pathlib import Path

DEVICES = 8


class _Counters(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64 * DEVICES) for name in ("allocated", "peak", "has_context")),
        *((name, ctypes.c_int64) for name in ("host_syncs", "collectives")),
    )


def _load():
    """Loads it without torch's warning that its kernels for collectives are replaced."""
    stderr, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        return ctypes.CDLL(os.environ["SIMULATED_GPUS"])
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(nowhere)


backend = _load()
backend.install()
backend.get_counters.restype = ctypes.POINTER(_Counters)
counters = backend.get_counters().contents


def contexts():
    """Returns the devices on which this process has opened a context."""
    return [index for index in range(DEVICES) if counters.has_context[index]]


@atexit.register
def _report():
    """Has each training process say which devices it has used, in the file that SIMULATED_GPUS_REPORT names."""
    if (path := os.environ.get("SIMULATED_GPUS_REPORT")) and "LOCAL_RANK" in os.environ:
        with Path(path).open("a") as report:
            print(os.environ["LOCAL_RANK"], *contexts(), file=report)
