"""Tells cheaply whether tensors that are too large to copy have been changed.

PyTorch's own count of changes misses writes through `.data`, and counts a broadcast that changes no value.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_TENSORS, _ELEMENTS = 16, 8


class Sample:
    """A few elements of a few of the tensors. That shows a change to most of them, such as an EMA's swap."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        chosen = tensors[:: len(tensors) // _TENSORS + 1]
        self._taken = [(tensor, _elements(tensor).clone()) for tensor in chosen if _is_plain(tensor)]

    def is_unchanged(self) -> bool:
        return all(_is_plain(tensor) and _are_equal(_elements(tensor), taken) for tensor, taken in self._taken)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_quantized) and tensor.is_contiguous()


def _elements(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1)[:: tensor.numel() // _ELEMENTS + 1]


def _are_equal(one: Tensor, other: Tensor) -> bool:
    """Bit for bit, because NaN equals nothing."""
    left, right = (t.clone(memory_format=torch.contiguous_format).cpu().view(torch.uint8) for t in (one, other))
    return torch.equal(left, right)
