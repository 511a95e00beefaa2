"""Configures, starts, watches and aborts NCCL, and counts its collectives."""

import logging
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from elasticjob.training.compat import process_groups

log = logging.getLogger(__name__)

_SAFE_TO_ABORT_SINCE = (2, 26, 2)
_HANGS_IF_NONBLOCKING = (2, 26)
_ABORT_TIMEOUT = 2
_DEFAULTS = {
    "TORCH_DIST_USE_NCCL2": "0",  # from torch 2.15, "nccl" is otherwise another class, which starts eagerly
    # After a failed collective, the watchdog would sleep for a minute, and closing the group waits for it.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "25",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # NCCL can be aborted safely only if no call blocks, and none connects in the middle of training.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "300",
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_NVLS_ENABLE": "0",
}


def is_available() -> bool:
    return bool(torch.cuda.is_available() and dist.is_nccl_available())


def configure() -> None:
    """Sets the variables that let a group be aborted. The user's values win, except for async error handling.

    NCCL reads its own only once in a process. They cost bandwidth, so a job that is restarted must not get them.
    """
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # it would end the process, and the state with it
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if is_available() and _version()[:2] != _HANGS_IF_NONBLOCKING:
        os.environ.setdefault("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")


def start(gpu: torch.device) -> None:
    """Starts NCCL, which also waits for its peers to connect."""
    if _version() < _SAFE_TO_ABORT_SINCE:
        log.warning("NCCL %s may hang when it is aborted. Use 2.26.2 or later.", ".".join(map(str, _version())))
    for backend in backends():
        name = type(backend).__name__
        if not process_groups.abort_method(backend):
            log.warning("%s can't be aborted, so the loss of a node will restart the processes of all others.", name)
        if not hasattr(backend, "get_error"):
            log.warning("%s reports no errors before torch 2.7. Set failurePolicy.progressTimeoutSeconds.", name)
    dist.all_reduce(torch.zeros(1, device=gpu))


def backends() -> list[Any]:
    """Returns the GPU backends of the default group and of the groups that the script has made."""
    on_gpu = process_groups.backends_for("cuda") if torch.cuda.is_initialized() else []
    unwrapped = (getattr(found, "wrapped_pg", found) for found in on_gpu)  # as by TORCH_DISTRIBUTED_DEBUG=DETAIL
    return [found for found in unwrapped if not isinstance(found, dist.ProcessGroupGloo)]


def collectives_started() -> int | None:
    """Returns a count that grows with each NCCL collective, or None if this torch does not expose one."""
    try:
        return sum(map(process_groups.collectives_started, backends()))
    except (AttributeError, RuntimeError):
        return None


def error() -> str | None:
    """Returns the name of an error or a timeout that torch's watchdog has seen, or None. Nothing else reports one."""
    for backend in backends():
        with suppress(AttributeError, RuntimeError):
            if (name := backend.get_error().name) != "SUCCESS":
                return str(name)
    return None


def wait() -> None:
    """Waits for all that has been started on the GPU, because the CPU runs ahead of it."""
    torch.cuda.synchronize()


def abort(chosen: Iterable[Any], gpu: torch.device) -> bool:
    """Ends those backends' collectives, which raise nothing and leave garbage. Returns whether all ended in time.

    Each gets a thread, because one communicator's abort may wait for another's kernel. The time is limited, because
    torch does not abort a communicator while that is starting, and it may be waiting for a lost peer.
    """

    def abort_one(method: Any) -> None:
        torch.cuda.set_device(gpu)
        method()

    methods = filter(None, map(process_groups.abort_method, chosen))
    aborts = [threading.Thread(target=abort_one, args=[one], name="elasticjob-abort", daemon=True) for one in methods]
    for thread in aborts:
        thread.start()
    deadline = time.monotonic() + _ABORT_TIMEOUT
    for thread in aborts:
        thread.join(deadline - time.monotonic())
    return not any(thread.is_alive() for thread in aborts)


def _version() -> tuple[int, ...]:
    return tuple(torch.cuda.nccl.version())
