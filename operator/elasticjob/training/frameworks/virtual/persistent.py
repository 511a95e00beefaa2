"""Detects random draws and counts in persistent DataLoader workers other than the training's, such as an evaluation's.

Those run on from one evaluation to the next, and the new workers after a change would not have them.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from elasticjob.training.frameworks import counters
from elasticjob.training.frameworks.patches import replaced, replaced_in_class
from elasticjob.training.frameworks.virtual import rng, workers

_flags: list[tuple[weakref.ref[Any], Tensor]] = []  # for each loader, in shared memory. Its workers set it as they draw


def watching() -> AbstractContextManager[None]:
    """Watches the workers that this process starts inside the block."""
    start = DataLoader._get_iterator

    def get_iterator(loader: Any) -> Any:
        if not loader.persistent_workers or isinstance(getattr(loader.collate_fn, "__self__", None), workers.Worker):
            return start(loader)
        _flags.append((weakref.ref(loader), flag := torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()))
        worker = _Watched(loader.worker_init_fn, loader.collate_fn, flag)
        with replaced(loader, worker_init_fn=worker.start, collate_fn=worker.collate):
            return start(loader)

    return replaced_in_class(DataLoader, _get_iterator=get_iterator)


def forget_discarded() -> None:
    """Forgets the loaders that are gone, such as one with which the script has looked at a batch while it loaded."""
    _flags[:] = [(loader, flag) for loader, flag in _flags if loader() is not None]


def have_started() -> bool:
    return bool(_flags)


def have_drawn() -> bool:
    has_drawn = any(flag for _, flag in _flags)
    if not has_drawn:
        _flags[1:] = [(loader, flag) for loader, flag in _flags[1:] if loader() is not None]  # each holds a file
    return has_drawn


class _Watched:
    """Wraps a loader's `worker_init_fn` and `collate_fn`. Each worker process has a copy."""

    def __init__(self, init: Callable[[int], None] | None, collate: Callable[[Any], Any], flag: Tensor) -> None:
        self._init, self._collate, self._flag = init, collate, flag

    def start(self, number: int) -> None:
        if self._init:
            self._init(number)
        self._first, self._batches = rng.read(workers.KINDS), 0
        self._find_change = counters.watch(getattr(get_worker_info(), "dataset", None), self._collate)

    def collate(self, samples: Any) -> Any:
        batch, self._batches = self._collate(samples), self._batches + 1
        if rng.read(workers.KINDS) != self._first or (self._batches.bit_count() == 1 and self._find_change()):
            self._flag.numpy().fill(True)  # which inference mode allows too
        return batch
