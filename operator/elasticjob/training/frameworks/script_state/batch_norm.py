"""Reads and writes BatchNorm's running statistics, which each rank works out from its own batches."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.compat import functions


class Statistics:
    """The running statistics of some models, as one flat tensor. It is false if they have none."""

    def __init__(self, models: Iterable[nn.Module] = ()) -> None:
        norms = (m for model in models for m in model.modules() if isinstance(m, nn.modules.batchnorm._NormBase))
        self._places: list[tuple[Any, str]] = [
            (norm._buffers, name) for norm in norms for name, found in norm._buffers.items() if found is not None
        ]

    def __bool__(self) -> bool:
        return bool(self._places)

    def read(self) -> Tensor | None:
        """Returns a copy, in single precision or better, or None if there are none."""
        if not (buffers := self._buffers()):
            return None
        first = buffers[0].new_empty(0, dtype=torch.float32)
        return torch.cat([first, *(buffer.flatten().to(first.device) for buffer in buffers)])

    def write(self, values: Tensor | None) -> None:
        """Undoes `read`. It ignores the values of any further models."""
        if values is not None and (buffers := self._buffers()):
            sizes = [buffer.numel() for buffer in buffers]
            parts = values[: sum(sizes)].to(buffers[0].device).split(sizes)
            functions.copy_each(buffers, [part.view_as(own).to(own) for part, own in zip(parts, buffers, strict=True)])

    def are(self, values: Tensor | None) -> bool:
        """Whether `read` would return those."""
        own = self.read()
        if own is None or values is None or own.shape != values.shape:
            return False
        return own.allclose(values.to(own), rtol=0, atol=0, equal_nan=True)

    def _buffers(self) -> list[Tensor]:
        return [holder[name].detach() for holder, name in self._places]
