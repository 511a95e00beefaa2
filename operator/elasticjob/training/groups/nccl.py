"""Configures, starts and aborts NCCL, and counts its collectives."""

import logging
import os
from contextlib import suppress
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

log = logging.getLogger(__name__)

_SAFE_TO_ABORT_SINCE = (2, 26, 2)
_DEFAULTS = {
    "TORCH_DIST_USE_NCCL2": "0",  # from torch 2.15, "nccl" is otherwise another class, which starts eagerly
    # After a failed collective, the watchdog would sleep for a minute, and closing the group waits for it.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "25",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # NCCL can be aborted safely only if no call blocks, and none connects in the middle of training.
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_NVLS_ENABLE": "0",
}


def configure() -> None:
    """Sets the variables that let a group be aborted. The user's values win, except for async error handling."""
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # it would end the process, and the state with it
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


def start(gpu: torch.device) -> None:
    """Starts NCCL, which also waits for its peers to connect."""
    if (version := tuple(torch.cuda.nccl.version())) < _SAFE_TO_ABORT_SINCE:
        log.warning("NCCL %s may hang when it is aborted. Use 2.26.2 or later.", ".".join(map(str, version)))
    torch.distributed.all_reduce(torch.zeros(1, device=gpu))


def backends() -> list[Any]:
    """Returns the NCCL backends of the default group and of the groups that the script has made."""
    on_gpu = backends_for("cuda") if torch.cuda.is_initialized() else []
    return [found for found in on_gpu if type(found).__name__.startswith("ProcessGroupNCCL")]


def backends_for(device: str) -> list[Any]:
    found = []
    for group in list(c10d._world.pg_map):
        with suppress(RuntimeError):
            found.append(group._get_backend(torch.device(device)))
    return found


def collectives_started() -> int | None:
    """Returns a count that grows with each NCCL collective, or None if this torch does not expose one."""
    try:
        return sum(backend._get_sequence_number_for_group() for backend in backends())
    except (AttributeError, RuntimeError):
        return None


def wait() -> None:
    """Waits for all that has been started on the GPU, because the CPU runs ahead of it."""
    torch.cuda.synchronize()


def abort() -> None:
    """Ends every collective. None raises an error, here or on a peer: their tensors are left with garbage."""
    if not (found := backends()):
        return
    # Together, because one communicator's abort may wait for another's kernel.
    found[0]._group_start()
    for communicator in found:
        (getattr(communicator, "abort", None) or communicator._shutdown)()  # its name before torch 2.6
    found[0]._group_end()
