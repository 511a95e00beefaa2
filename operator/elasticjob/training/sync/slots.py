"""Describes a tensor apart from its bytes, so that those can be sent without a copy."""

import math
import mmap
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

SMALL = 64 << 10  # tensors under this size are not worth a message of their own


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
        """A tensor of this kind on the host, in that memory."""
        flat = torch.frombuffer(memory, dtype=self.dtype, count=math.prod(self.shape), offset=offset)
        return flat.view(self.shape).detach()


def new_memory(size: int) -> mmap.mmap:
    """It has huge pages, because faulting small ones in takes as long as a fast transfer."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
