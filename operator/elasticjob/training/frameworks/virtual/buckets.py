"""Accumulates a process's gradients in DDP's own buckets, so that several passes need no more memory than one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from elasticjob.training.compat import functions


class Buckets:
    """The views into the buckets of a DDP that has `gradient_as_bucket_view`.

    DDP itself makes a gradient such a view only as it reduces, which is in the last pass.
    """

    def __init__(self, ddp: Any, are_views_expected: bool = False) -> None:
        """`are_views_expected` is whether the script has asked for views itself."""
        self._parameters, self._are_views_expected = list(ddp.parameters()), are_views_expected
        self._views: dict[Tensor, Tensor] = {}

    @contextmanager
    def finding(self) -> Iterator[None]:
        """Finds the views of any buckets that DDP makes inside the block. It moves existing gradients into those."""
        unset = [p for p in self._parameters if p.requires_grad and p.grad is None]
        for parameter in unset:
            parameter.grad = parameter.new_zeros(()).expand_as(parameter)
        before = [p.grad for p in self._parameters]
        try:
            yield
            pairs = zip(self._parameters, before, strict=True)
            self._views |= {p: p.grad for p, old in pairs if p.grad is not old and p.grad is not None}
        finally:
            for parameter in unset:
                parameter.grad = None

    def move_in(self) -> None:
        """Moves the gradients that a pass has allocated into the buckets."""
        new = {p: p.grad for p, view in self._views.items() if p.grad is not None and p.grad is not view}
        if new:
            functions.copy_each([self._views[parameter] for parameter in new], list(new.values()))
            for parameter in new:
                parameter.grad = self._views[parameter]

    def scale(self, factor: float) -> None:
        """Multiplies the reduced gradients. They leave the buckets, since a script may keep them beyond the step."""
        reduced = {p: p.grad for p in self._parameters if p.grad is not None}
        if self._are_views_expected:
            functions.multiply_each(list(reduced.values()), factor)
            return
        for parameter, product in zip(reduced, functions.products(list(reduced.values()), factor), strict=True):
            parameter.grad = product
