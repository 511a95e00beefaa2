"""Tells cheaply whether tensors that are too large to copy have been changed.

PyTorch's own count of changes misses writes through `.data`, and counts a broadcast that changes no value.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from elasticjob.training.model_state.sharding import local

_TENSORS, _ELEMENTS = 16, 8


class Sample:
    """A few elements of a few of the tensors. That shows a change to most of them, such as an EMA's swap."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._chosen = [tensor for tensor in map(local, tensors[:: len(tensors) // _TENSORS + 1]) if _is_plain(tensor)]
        self._addresses: list[int] = []
        self._copies: list[Tensor] = []

    def take(self) -> None:
        """Remembers the values as they are now. This runs at each commit, so it reuses its views where it can."""
        if self._addresses != (addresses := [tensor.data_ptr() for tensor in self._chosen]):
            self._chosen = list(filter(_is_plain, self._chosen))  # it may have been given another memory format
            self._addresses, self._views = addresses, list(map(_elements, self._chosen))
            self._copies = [view.clone() for view in self._views]
        elif self._copies:
            torch._foreach_copy_(self._copies, self._views)

    def is_unchanged(self) -> bool:
        return all(map(_are_equal, map(_elements, self._chosen), self._copies))


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_quantized) and tensor.is_contiguous()


def _elements(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: tensor.numel() // _ELEMENTS + 1]


def _are_equal(one: Tensor, other: Tensor) -> bool:
    """Bit for bit, because NaN equals nothing."""
    left, right = (t.clone(memory_format=torch.contiguous_format).cpu().view(torch.uint8) for t in (one, other))
    return torch.equal(left, right)
