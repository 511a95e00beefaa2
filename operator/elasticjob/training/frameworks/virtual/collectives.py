"""Does a collective of the full size with one real collective, for ranks that share processes.

Each function gets the arguments of every local rank's call to `ProcessGroup`, and how many of those ranks count. Under
FSDP a process may add a padding rank, whose input is left out.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.groups import messages, threads

Calls = list[tuple[Any, ...]]

SUMS = ("allreduce", "allreduce_coalesced", "reduce")
GATHERS = ("allgather", "_allgather_base", "all_gather_single", "gather")
OTHERS = (
    *("broadcast", "scatter", "send", "recv", "recv_anysource", "alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "allgather_coalesced"),
)
NAMES = [name for name in (*SUMS, *GATHERS, *OTHERS, "barrier") if hasattr(dist.ProcessGroup, name)]

COMBINING: dict[str, Any] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


class Done:
    """Stands in for a collective's `Work`."""

    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    is_completed = wait


def operation(options: Any) -> str:
    """Returns the name of an all-reduce's operation."""
    return str(options.reduceOp.op.name) if hasattr(options, "reduceOp") else "SUM"


def _all_reduce(calls: Calls, count: int, full_size: int) -> None:
    if (name := operation(calls[0][-1])) not in COMBINING:
        raise UnsupportedScript(f"An evaluation reduces with {name}")
    tensors = [call[0][0] for call in calls]
    total = functools.reduce(COMBINING[name], (tensor.detach() for tensor in tensors[:count])).clone()
    dist.all_reduce(total, getattr(dist.ReduceOp, "SUM" if name == "AVG" else name))
    for tensor in tensors:
        _fill(tensor, total / full_size if name == "AVG" else total)


def _all_gather(calls: Calls, count: int, full_size: int) -> None:
    size = dist.get_world_size()
    own = [(call[1] if isinstance(call[1], Tensor) else call[1][0]).detach().reshape(-1) for call in calls[:count]]
    sent = torch.stack([*own, *own[:1] * (-(-full_size // size) - count)])
    received = [torch.empty_like(sent) for _ in range(size)]
    dist.all_gather(received, sent)
    rows = torch.stack(received, dim=1).flatten(0, 1)[:full_size]
    for output, *_ in calls:
        for tensor, values in [(output, rows)] if isinstance(output, Tensor) else zip(output[0], rows, strict=True):
            _fill(tensor, values)


def _broadcast(calls: Calls, count: int, full_size: int) -> None:
    place, source = divmod(calls[0][1].rootRank, dist.get_world_size())
    values = calls[place if dist.get_rank() == source else 0][0][0].detach().clone()
    dist.broadcast(values, source)
    for (tensor,), *_ in calls:
        _fill(tensor, values)


def _barrier(*_: Any) -> None:
    threads.wait(messages.begin_barrier())


def _fill(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():  # another thread's mode may differ
        tensor.copy_(values.view_as(tensor))


KNOWN: dict[str, Callable[[Calls, int, int], None]] = {
    "allreduce": _all_reduce,
    **dict.fromkeys(("allgather", "_allgather_base", "all_gather_single"), _all_gather),
    "broadcast": _broadcast,
    "barrier": _barrier,
}
