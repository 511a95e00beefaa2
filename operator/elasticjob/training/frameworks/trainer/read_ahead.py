"""Keeps the batches that accelerate has collated before they are due, for a held job's checkpoint.

A collator may draw random numbers or keep a count. It would then give other batches if it were asked for those again.
"""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist

from elasticjob.training.frameworks.patches import is_a, replaced
from elasticjob.training.frameworks.virtual import rng

_END = object()


class ReadAhead:
    """Records the batches that an accelerate loader has prefetched, during one epoch."""

    def __init__(
        self,
        loader: Any,
        skipped: int = 0,
        saved: dict[int, Any] | None = None,
        states: dict[int, rng.States] | None = None,
    ) -> None:
        """The loader leaves out its first `skipped` batches. Those in `saved` replace the ones that it collates.

        A checkpoint from before the job was held has no batch, but the RNG `states` that it was made from.
        """
        self._inner, self._saved, self._states = getattr(loader, "base_dataloader", None), saved or {}, states or {}
        reads_for_all = is_a(loader, "DataLoaderDispatcher") and dist.is_initialized() and not loader.split_batches
        self._count = dist.get_world_size() if reads_for_all else 1
        self._first = skipped * self._count
        self.batches: dict[int, Any] = {}  # the latest, by their places in the epoch

    def following(self) -> AbstractContextManager[None]:
        """Records the batches of a loader that starts inside the block. One with workers rereads its epoch instead."""
        inner = self._inner
        if inner is None or inner.num_workers:
            return nullcontext()
        start = inner.__iter__
        return replaced(inner, __iter__=lambda: self._follow(start()))

    def _follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        for place in itertools.count(self._first):
            rng.write(self._states.get(place, {}))
            if (batch := next(batches, _END)) is _END:
                return
            self.batches[place] = self._saved.pop(place, batch)
            self.batches.pop(place - self._count, None)
            yield self.batches[place]
