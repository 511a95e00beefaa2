"""Keeps the hooks that run again when a held job resumes from changing its weights or its settings twice."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from elasticjob.training.model_state import digests


class DeferredLoad:
    """Replaces the method that loads the weights, so that they are loaded after the script's hooks.

    Those may change or copy the weights as training begins, and must then see the initial ones.
    """

    def __init__(self, load: Callable[..., Any]) -> None:
        self._load = load
        self._call: Callable[[], Any] | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        self._call = functools.partial(self._load, *arguments, **keywords)

    def load(self) -> None:
        if self._call:
            self._call()

    @contextmanager
    def undoing_changes(self, model: torch.nn.Module) -> Iterator[None]:
        """Loads the weights again if the block has changed them, and then frees the checkpoint's copy."""
        call, self._call = self._call, None
        before = call and digests.checksum(model.parameters())
        yield
        if call and before != digests.checksum(model.parameters()):
            buffers = [(name, buffer.clone()) for name, buffer in model.named_buffers()]
            call()
            for name, own in buffers:  # the checkpoint has those of rank 0
                model.get_buffer(name).detach().copy_(own)


def settings_of(optimizers: list[Any]) -> Callable[[], None]:
    """Returns a function that restores the optimizers' current settings, such as their learning rates.

    A hook that runs again on resuming would otherwise change them twice.
    """
    groups = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]

    def go_back() -> None:
        for group, saved in groups:
            group.update(saved)

    return go_back
