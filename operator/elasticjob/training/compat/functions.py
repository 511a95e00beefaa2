"""Calls the private functions of autograd, Dynamo, the DataLoader and the distributed checkpoints."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def multiply_each(tensors: list[Tensor], factor: float) -> None:
    """Multiplies the tensors in place, with a few kernels for them all."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def products(tensors: list[Tensor], factor: float) -> Sequence[Tensor]:
    """Returns new tensors, where `multiply_each` changes them."""
    return torch._foreach_mul(tensors, factor) if tensors else []


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies many tensors, with one kernel on a GPU."""
    torch._foreach_copy_(list(targets), list(sources))


def norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the Euclidean norms of many tensors, with one kernel on a GPU."""
    return list(torch._foreach_norm(list(tensors)))


def outside_graphs(function: Callable[..., None]) -> Any:
    """Wraps a hook so that Dynamo does not trace it, since a script may compile its whole step."""
    return torch._disable_dynamo(function)


def next_autograd_node() -> int:
    """Returns the sequence number that this thread's next autograd node will have."""
    return int(torch.autograd._get_sequence_nr())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def hide_worker_info() -> None:
    """Makes `get_worker_info` return None in this DataLoader worker."""
    from torch.utils.data._utils import worker

    worker._worker_info = None


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """Returns where this rank's shard of a DTensor lies in the full tensor."""
    from torch.distributed.checkpoint.planner_helpers import _create_chunk_from_dtensor

    return tuple(map(int, _create_chunk_from_dtensor(tensor).offsets))


def flatten(state_dict: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values under the names that torch's distributed format gives them, and each name's path."""
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    return flatten_state_dict(state_dict)


def storage_info(file: str, offset: int, length: int) -> Any:
    """Returns the entry by which torch's distributed format finds a tensor in a file."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def create_optimizer_state(optimizer: Any) -> None:
    """Has an optimizer allocate its moments, by a step that changes nothing."""
    from torch.distributed.checkpoint.state_dict import _init_optim_state

    _init_optim_state(optimizer)
