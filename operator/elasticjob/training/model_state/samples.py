"""Tells cheaply whether tensors that are too large to copy have been changed, or differ from another rank's.

PyTorch's own count of changes misses writes through `.data`, and counts a broadcast that changes no value.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.compat import functions
from elasticjob.training.model_state import digests, parts, trees
from elasticjob.training.model_state.sharding import is_optimizer, local

_TENSORS, _ELEMENTS = 16, 8
_COMPARED_ELEMENTS, _STRIDE = 128, 1_000_003  # a prime, so that they are in no one row or column
_COMPARED_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)
_LEAST_TOLERANCE, _ROUNDINGS = 1e-3, 8


class Sample:
    """A few elements of a few tensors. They reveal a change to most of the tensors, such as an EMA's swap."""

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
            functions.copy_each(self._copies, self._views)

    def is_unchanged(self) -> bool:
        return not any(self.differences())

    def differences(self) -> list[Tensor]:
        """Returns, for each device, whether a bit has changed there. It does not wait for the device."""
        pairs: dict[torch.device, list[tuple[Tensor, Tensor]]] = {}
        for tensor, copy in zip(self._chosen, self._copies, strict=False):
            if (tensor.device, tensor.dtype, (live := _elements(tensor)).shape) != (
                copy.device,
                copy.dtype,
                copy.shape,
            ):
                return [copy.new_ones((), dtype=torch.bool)]
            pairs.setdefault(copy.device, []).append((live, copy))
        return [torch.ne(*map(_bytes_of, zip(*found, strict=True))).any() for found in pairs.values()]


class Elements:
    """Holds some elements of each tensor that a part's digest leaves out, to be compared with another rank's.

    Modules' buffers are not among them, because batch statistics differ by rank. Nor is an optimizer's state, since
    a difference there shows in the parameters.
    """

    def __init__(self, part: Any) -> None:
        tensors = _large(part)
        for _, found in parts.find_objects("", part):
            if isinstance(found, nn.Module):
                tensors += found.parameters()
            elif not is_optimizer(found):
                tensors += _large(found.state_dict())
        tensors = [t.detach() for t in tensors if is_dense(t) and t.dtype in _COMPARED_TYPES and t.numel()]
        places = torch.arange(_COMPARED_ELEMENTS, device="cpu") * _STRIDE
        rows = (tensor.take((places % tensor.numel()).to(tensor.device)) for tensor in tensors)
        self._rows = [row.tolist() for row in rows]  # pickling a tensor would call torch.save, which scripts wrap
        self._roundings = [torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0 for tensor in tensors]

    def are_close_to(self, other: "Elements") -> bool:
        """Whether each tensor's elements match the other's, up to rounding error."""
        if self._roundings != other._roundings:
            return False
        if self._rows == other._rows:
            return True
        ours, theirs = (
            torch.tensor(e._rows, dtype=torch.float64, device="cpu").nan_to_num(0, 0, 0) for e in (self, other)
        )
        tolerances = (_ROUNDINGS * ours.new_tensor(self._roundings)).clamp(min=_LEAST_TOLERANCE)
        return bool(((ours - theirs).abs().amax(1) <= tolerances * theirs.abs().amax(1)).all())


def _large(tree: Any) -> list[Tensor]:
    """Returns the tree's large dense tensors, in an order that does not depend on dictionary order."""
    found = {path: t for path, t in trees.tensors(tree).items() if is_dense(t) and t.numel() > digests.MOST_ELEMENTS}
    return [found[path] for path in sorted(found, key=repr)]


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, whose elements can be read."""
    is_strided = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_strided and not (tensor.is_meta or tensor.is_quantized)


def _is_plain(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.is_contiguous()


def _elements(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: tensor.numel() // _ELEMENTS + 1]


def _bytes_of(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the tensors' bytes in one row, so that NaN equals NaN."""
    return torch.cat([tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8) for tensor in tensors])
