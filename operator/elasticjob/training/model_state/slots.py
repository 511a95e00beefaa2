"""Describes a tensor apart from its bytes, so that those can be sent without a copy."""

import ctypes
import itertools
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SMALL = 64 << 10  # tensors under this size are not worth a message of their own

_WIPE_ON_FORK = 18  # Linux's number, which Python has no name for

_spare: deque[mmap.mmap] = deque(maxlen=2)


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor in the outline that is sent first."""

    index: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str

    @classmethod
    def of(cls, index: int, tensor: Tensor) -> "Slot":
        return cls(index, tuple(tensor.shape), tensor.dtype, tensor.device.type)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def suits(self, tensor: Tensor) -> bool:
        return not tensor.is_sparse and self == Slot.of(self.index, tensor)

    def view(self, memory: mmap.mmap, offset: int = 0) -> Tensor:
        """Returns a CPU tensor of this shape and dtype, backed by `memory`."""
        flat = torch.frombuffer(memory, dtype=self.dtype, count=math.prod(self.shape), offset=offset)
        return flat.view(self.shape).detach()


def new_memory(size: int) -> mmap.mmap:
    """Allocates memory with huge pages, because faulting in small pages takes as long as a fast transfer."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def reused_memory(size: int) -> Any:
    """Allocates memory that is recycled once no tensor uses it. New pages cost more to fault in than to fill."""
    pages = _spare.pop() if _spare else new_memory(size)
    pages.resize(size)
    with suppress(OSError):  # or a DataLoader's process would keep the old contents alive
        pages.madvise(_WIPE_ON_FORK)
    lease = (ctypes.c_ubyte * size).from_address(ctypes.addressof(ctypes.c_ubyte.from_buffer(pages)))
    weakref.finalize(lease, _spare.append, pages)
    return lease


def free_spare_memory() -> None:
    _spare.clear()


def allocate(
    slots: Iterable[Slot], devices: Mapping[str, torch.device], memory: Callable[[int], Any] = new_memory
) -> dict[int, Tensor]:
    """Allocates a tensor for each slot, by index. Large CPU tensors share one allocation."""
    slots = list(slots)
    large = [slot for slot in slots if slot.device == "cpu" and slot.nbytes >= SMALL]
    *offsets, size = itertools.accumulate((slot.nbytes + -slot.nbytes % 64 for slot in large), initial=0)
    tensors = {}
    if large:
        pages = memory(size)
        tensors = {slot.index: slot.view(pages, offset) for slot, offset in zip(large, offsets, strict=True)}
    for slot in slots:
        if slot.index not in tensors:
            device = devices.get(slot.device, slot.device)
            tensors[slot.index] = torch.empty(slot.shape, dtype=slot.dtype, device=device)
    return tensors
