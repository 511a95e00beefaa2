"""Short digests of a state's parts and of samples, by which ranks find out that theirs differ."""

import ctypes
import dataclasses
import hashlib
import math
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from elasticjob.training.model_state.generators import Own
from elasticjob.training.model_state.parts import is_object
from elasticjob.training.model_state.sharding import is_dtensor

MOST_ELEMENTS = 4096  # a larger tensor's values are left out of a part's digest
_DEEPEST = 8
_PLAIN = {type(None), bool, int, float, str}
# One plain sum would be the same for two masks that are equally sparse, and for 512 ones and 512 zeros. So the
# checksum adds up many weighted sums, each over an odd number of words.
_WORDS_IN_A_SUM, _SCATTERING = 509, 0x2545F4914F6CDD1D


def of(value: Any, with_tensors: bool = True) -> str:
    """Returns a short digest of a value, which is the same for equal values in any process.

    Modules, optimizers' moments and large tensors are left out. They cost too much, and batch statistics may differ.
    """
    outline = _outline(value, _Detail(MOST_ELEMENTS if with_tensors else -1, with_private=True), _DEEPEST)
    return hashlib.sha256(repr(outline).encode()).hexdigest()[:12]


def of_data(value: Any) -> int:
    """Returns a checksum of samples or files, which is the same in any process.

    All their tensors and arrays count. An object's private attributes don't, since they may hold a decoder's handle.
    """
    return zlib.crc32(repr(_outline(value, _Detail(math.inf, with_private=False), _DEEPEST)).encode())


def checksum(tensors: Iterable[Tensor], with_devices: bool = True) -> int:
    """Returns a fast checksum of large tensors. It detects accidental differences, not deliberate ones."""

    def summary(tensor: Tensor) -> Any:
        flat = tensor.detach().to_dense().reshape(-1)
        raw = (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
        is_aligned = len(raw) % 4 == raw.storage_offset() % 4 == 0
        words = raw.view(torch.int32) if is_aligned else raw
        whole = len(words) - len(words) % _WORDS_IN_A_SUM
        sums = torch.cat([words[:whole].view(-1, _WORDS_IN_A_SUM).sum(1, dtype=torch.int32), words[whole:].int()])
        weights = torch.arange(1, len(sums) + 1, device=sums.device) * _SCATTERING
        total = int((sums * (weights ^ (weights >> 29) | 1)).sum())
        return tensor.shape, tensor.dtype, with_devices and tensor.device.type, total

    summaries = [summary(tensor) for tensor in tensors if tensor.numel()]
    return int(hashlib.sha256(repr(summaries).encode()).hexdigest()[:15], 16)


class _Detail(NamedTuple):
    most_elements: float  # a larger tensor's values don't count. Below 0, RNG states don't either
    with_private: bool


def _outline(value: Any, detail: _Detail, depth: int) -> Any:
    """Returns plain values whose `repr` stands for that value."""

    def inside(item: Any) -> Any:
        return _outline(item, detail, depth - 1)

    if type(value) in _PLAIN:
        return value
    if depth == 0 or isinstance(value, nn.Module):
        return None
    if isinstance(value, Tensor):
        return _outline_of_tensor(value, detail.most_elements)
    if hasattr(value, "param_groups"):
        return [inside(group.get("lr")) for group in value.param_groups]
    if Own.suits(value):
        return detail.most_elements >= 0 and _outline(Own(value).state_dict(), _Detail(math.inf, True), _DEEPEST)
    if is_object(value):
        return inside(value.state_dict())
    if isinstance(value, Mapping | set | frozenset):
        return sorted(repr(inside(item)) for item in (value.items() if isinstance(value, Mapping) else value))
    if isinstance(value, list | tuple | deque):
        return list(value) if _PLAIN.issuperset(map(type, value)) else [inside(item) for item in value]
    if isinstance(value, bytes | bytearray):
        return len(value), zlib.crc32(value)
    if hasattr(value, "tobytes") and not isinstance(value, type):  # NumPy's arrays and numbers, and PIL's images
        if getattr(value, "shape", None) == () or getattr(getattr(value, "dtype", None), "hasobject", False):
            return inside(value.tolist())
        return inside(value.tobytes())
    if not dataclasses.is_dataclass(value) and " at 0x" not in (text := repr(value)):
        return text
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return inside({name: getattr(value, name, None) for name in names if detail.with_private or name[0] != "_"})


def _outline_of_tensor(tensor: Tensor, most_elements: float) -> Any:
    if tensor.is_nested:
        return [_outline_of_tensor(row, most_elements) for row in tensor.unbind()]
    is_readable = tensor.layout == torch.strided and not (tensor.is_meta or is_dtensor(tensor))
    if not (is_readable and 0 < tensor.numel() <= most_elements):
        return tuple(tensor.shape)
    dense = tensor.detach().cpu().contiguous()
    if not dense.data_ptr():  # a subclass that only wraps other tensors
        return tuple(tensor.shape)
    return tuple(tensor.shape), zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
