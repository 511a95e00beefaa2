"""Short digests of a state's parts, by which ranks find out that theirs differ."""

import hashlib
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.model_state import trees
from elasticjob.training.model_state.generators import Own
from elasticjob.training.model_state.parts import is_object
from elasticjob.training.model_state.sharding import is_dtensor

_MOST_ELEMENTS = 4096
_DEEPEST = 8
# One plain sum would be the same for two masks that are equally sparse, and for 512 ones and 512 zeros. So there are
# many, each of an odd number of words and with a weight of its own.
_WORDS_IN_A_SUM, _SCATTERING = 509, 0x2545F4914F6CDD1D


def of(value: Any, with_tensors: bool = True) -> str:
    """Equal values have equal digests in any process.

    Modules, optimizers' moments and large tensors are left out. They cost too much, and batch statistics may differ.
    """
    return hashlib.sha256(repr(_outline(value, with_tensors, _DEEPEST)).encode()).hexdigest()[:12]


def checksum(tensors: Iterable[Tensor], with_devices: bool = True) -> int:
    """A number for large tensors, at the speed of memory. It tells apart those that differ by chance, not by design."""

    def summary(tensor: Tensor) -> Any:
        raw = tensor.detach().to_dense().reshape(-1).view(torch.uint8)
        is_aligned = len(raw) % 4 == raw.storage_offset() % 4 == 0
        words = raw.view(torch.int32) if is_aligned else raw
        whole = len(words) - len(words) % _WORDS_IN_A_SUM
        sums = torch.cat([words[:whole].view(-1, _WORDS_IN_A_SUM).sum(1, dtype=torch.int32), words[whole:].int()])
        weights = torch.arange(1, len(sums) + 1, device=sums.device) * _SCATTERING
        total = int((sums * (weights ^ (weights >> 29) | 1)).sum())
        return tensor.shape, tensor.dtype, with_devices and tensor.device.type, total

    summaries = [summary(tensor) for tensor in tensors if tensor.numel()]
    return int(hashlib.sha256(repr(summaries).encode()).hexdigest()[:15], 16)


def _outline(value: Any, with_tensors: bool, depth: int) -> Any:
    def inside(item: Any) -> Any:
        return _outline(item, with_tensors, depth - 1)

    if depth == 0 or isinstance(value, nn.Module):
        return None
    if isinstance(value, Tensor):
        is_readable = with_tensors and value.numel() <= _MOST_ELEMENTS and not (value.is_sparse or is_dtensor(value))
        return value.tolist() if is_readable else tuple(value.shape)
    if hasattr(value, "param_groups"):
        return [inside(group.get("lr")) for group in value.param_groups]
    if Own.suits(value):
        return with_tensors and repr(trees.replace(Own(value).state_dict(), Tensor, lambda _, state: state.tolist()))
    if is_object(value):
        return inside(value.state_dict())
    if isinstance(value, dict | set | frozenset):
        return sorted(repr(inside(item)) for item in (value.items() if isinstance(value, dict) else value))
    if isinstance(value, list | tuple | deque):
        return [inside(item) for item in value]
    if " at 0x" not in (text := repr(value)):
        return text
    return inside(getattr(value, "__dict__", None))
