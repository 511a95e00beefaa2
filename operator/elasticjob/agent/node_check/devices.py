"""Gives devices work with a known result, and times it. As a program, it does that for some GPUs, into a file."""

import functools
import json
import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from elasticjob.agent.node_check import nvml

log = logging.getLogger(__name__)

_SIZES, _LONG_ENOUGH = (256, 1024, 4096), 0.001  # the matrices grow until a product takes that many seconds
_REPEATS = 10  # the fastest counts, since a busy machine interrupts some
_SUMMED_ELEMENTS = 1 << 20


class Result(NamedTuple):
    """What the check has found, as in a `Registration`. Without a device, it could not tell."""

    device: str = ""
    speed: int = 0
    check_problem: str = ""


class _Fault(Exception):
    pass


def check(devices: Sequence[torch.device]) -> Result:
    """Checks the devices. An error that is no sign of bad hardware, such as a lack of memory, fails nothing."""
    name, speed = "", 0
    try:
        is_gpu = devices[0].type == "cuda"
        name = torch.cuda.get_device_name(devices[0]) if is_gpu else f"CPU ({torch.backends.cpu.get_cpu_capability()})"
        for device in devices if is_gpu else ():
            if action := nvml.recovery_action(f"GPU-{getattr(torch.cuda.get_device_properties(device), 'uuid', '')}"):
                raise _Fault(f"NVML says that {device} needs {action}.")
        speed = min(map(_speed_of, devices))
        if len(devices) > 1:
            _sum_across(devices)
    except _Fault as fault:
        return Result(name, 0, str(fault))
    except Exception as error:
        if "uncorrectable" in str(error):  # CUDA's word for a fault of the memory or of NVLink
            return Result(name or "GPU", 0, f"{str(error).splitlines()[0][:200]}.")
        log.warning("A part of the node check could not run: %r", error)
    return Result(name, speed) if speed else Result()


def _speed_of(device: torch.device) -> int:
    """Returns the device's best speed at products of matrices, in MFLOP/s. Raises if one of them is wrong."""
    kinds = (torch.float32, torch.float16) if device.type == "cuda" else (torch.float32,)  # the last is timed
    for size in _SIZES if device.type == "cuda" else _SIZES[:1]:
        seconds = [_multiply(device, kind, size) for kind in kinds][-1]
        if seconds >= _LONG_ENOUGH:
            break
    return round(2 * size**3 / seconds / 1e6)


def _multiply(device: torch.device, kind: torch.dtype, size: int) -> float:
    """Returns the shortest time of a product. Small whole numbers give the same result in any order of summing."""
    matrix, row_sums = _matrix(size)
    own, times = matrix.to(device).to(kind), []
    for _ in range(_REPEATS):
        started = _time(device)
        product = own @ own
        times.append(_time(device) - started)
        if not torch.equal(product.sum(1, dtype=torch.float64).cpu(), row_sums):
            raise _Fault(f"{device} has multiplied two matrices wrongly.")
    return min(times)


@functools.cache
def _matrix(size: int) -> tuple[Tensor, Tensor]:
    """Returns a matrix, and the sums of its square's rows, which need no product of matrices."""
    matrix = torch.randint(-1, 2, (size, size), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    sums = matrix.sum(1, dtype=torch.int32)
    return matrix, torch.cat([(rows * sums).sum(1) for rows in matrix.split(256)]).double()


def _time(device: torch.device) -> float:
    """Returns the time once the device is idle."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _sum_across(devices: Sequence[torch.device]) -> None:
    """Raises unless NCCL gives every device the right sum."""
    tensors = [torch.full([_SUMMED_ELEMENTS], number + 1.0, device=device) for number, device in enumerate(devices)]
    torch.cuda.nccl.all_reduce(tensors)
    for tensor in tensors:
        if not bool((tensor == sum(range(len(devices) + 1))).all()):
            raise _Fault(f"An all-reduce within the node has given {tensor.device} a wrong sum.")


if __name__ == "__main__":
    found = check([torch.device("cuda", index) for index in range(int(sys.argv[1]))])
    Path(sys.argv[2]).write_text(json.dumps(found))
