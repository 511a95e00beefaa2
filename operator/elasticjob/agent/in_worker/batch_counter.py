"""Counts the samples that one process trains on in each step. Like `meter`, this is imported before torch."""

import math
import os
import sys
from typing import Any

_SIZES = "_elasticjob_sizes"


class BatchCounter:
    """Counts a DataLoader's batches as the script takes them, and not as its processes read them ahead.

    A short last batch counts as a whole one, and a batch whose size is not fixed counts as infinite.
    """

    def __init__(self) -> None:
        self._taken: dict[int, float] = {}  # since the last backward pass, by the id of the loader's iterator
        self._trained = 0.0
        self._last_optimizer: int | None = None  # that had a batch
        self._global_batch: float | None = None

    def note_index(self, batches: Any, index: Any) -> None:
        """Records the size of the batch of indices that a DataLoader has drawn from its sampler."""
        sizes, size = vars(batches).setdefault(_SIZES, []), len(index) if isinstance(index, list) else math.inf
        if len(sizes) < 3 and size not in sizes:
            sizes.append(size)

    def note_batch(self, batches: Any) -> None:
        if sys.modules["torch"].is_grad_enabled():
            sizes: list[float] = getattr(batches, _SIZES, [])
            is_fixed = 0 < len(sizes) < 3 and sizes[0] >= sizes[-1]
            self._taken[id(batches)] = self._taken.get(id(batches), 0) + (sizes[0] if is_fixed else math.inf)

    def note_end(self, batches: Any) -> None:
        """Discards an exhausted loader's batches that had no backward pass, since they were for evaluation."""
        self._taken.pop(id(batches), None)

    def note_backward(self) -> None:
        if self._taken:
            taken, self._taken = self._taken, {}
            self._trained += sum(taken.copy().values())  # another thread may be loading

    def note_library(self, source: Any) -> None:
        """Takes the global batch size from the library's Sampler or Stream, whose per-rank batches may be padded."""
        self._global_batch = getattr(source, "_batch_size", math.inf)

    def end_step(self, optimizer: Any) -> float:
        """Ends the step, and returns this process's share of the global batch.

        Returns NaN for an optimizer that steps after another on the same batch, as in a GAN.
        """
        self.note_backward()
        trained, self._trained = self._trained, 0.0
        if self._global_batch is not None:
            return self._global_batch if os.environ.get("RANK") == "0" else 0
        if trained:
            self._last_optimizer = id(optimizer)
        return trained if self._last_optimizer in (None, id(optimizer)) else math.nan
