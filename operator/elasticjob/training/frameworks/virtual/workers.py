"""Follows the RNG states of a DataLoader's workers, so that new ones can go on from the middle of an epoch."""

from collections.abc import Callable
from typing import Any

from elasticjob.training.frameworks.virtual import rng

KINDS = ("torch", "python", "numpy")


class Worker:
    """Wraps a loader's `worker_init_fn` and `collate_fn`. Each worker process has a copy."""

    def __init__(
        self,
        init: Callable[[int], None] | None,
        collate: Callable[[Any], Any],
        saved: list[rng.States],
        placeholders: int,
        is_persistent: bool,
    ) -> None:
        """`saved` has the states to go on from. The first `placeholders` workers get a batch that is thrown away."""
        self._init, self._collate, self._saved = init, collate, saved
        self._placeholders, self._is_persistent = placeholders, is_persistent

    def start(self, number: int) -> None:
        if self._init:
            self._init(number)
        rng.write(self._saved[number])
        self._first, self._has_placeholder = rng.read(KINDS), number < self._placeholders
        # Another process could not work out the seed of a persistent worker, which is from an earlier epoch.
        self._reported = {} if self._is_persistent else self._first

    def collate(self, samples: Any) -> tuple[Any, rng.States]:
        """Returns the batch, and the RNG states that have changed since this worker's last one."""
        batch = self._collate(samples)
        if self._has_placeholder:
            self._has_placeholder = False
            rng.write(self._first)
            return batch, {}
        before, self._reported = self._reported, rng.read(KINDS)
        return batch, rng.changes(before, self._reported)
