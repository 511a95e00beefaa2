"""Detects random draws in persistent DataLoader workers other than the training's, such as an evaluation's.

Their RNG states run on from one evaluation to the next, and the new workers after a change would not have those.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from elasticjob.training.frameworks.patches import replaced, replaced_in_class
from elasticjob.training.frameworks.virtual import rng, workers

_flags: list[Tensor] = []  # one in shared memory, once there are such workers. They set it when they draw


def watching() -> AbstractContextManager[None]:
    """Watches the workers that this process starts inside the block."""
    start = DataLoader._get_iterator

    def get_iterator(loader: Any) -> Any:
        if not loader.persistent_workers or isinstance(getattr(loader.collate_fn, "__self__", None), workers.Worker):
            return start(loader)
        _flags[:] = _flags or [torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()]
        worker = _Watched(loader.worker_init_fn, loader.collate_fn, _flags[0])
        with replaced(loader, worker_init_fn=worker.start, collate_fn=worker.collate):
            return start(loader)

    return replaced_in_class(DataLoader, _get_iterator=get_iterator)


def have_started() -> bool:
    return bool(_flags)


def have_drawn() -> bool:
    return any(_flags)


class _Watched:
    """Wraps a loader's `worker_init_fn` and `collate_fn`. Each worker process has a copy."""

    def __init__(self, init: Callable[[int], None] | None, collate: Callable[[Any], Any], flag: Tensor) -> None:
        self._init, self._collate, self._flag = init, collate, flag

    def start(self, number: int) -> None:
        if self._init:
            self._init(number)
        self._first = rng.read(workers.KINDS)

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if rng.read(workers.KINDS) != self._first:
            self._flag.numpy().fill(True)  # which inference mode allows too
        return batch
