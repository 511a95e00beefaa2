"""Keeps the hooks that run again when a held job resumes from changing its weights or its settings twice."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from elasticjob.training.model_state import digests, quantized
from elasticjob.training.model_state.parts import is_like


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
        """Undoes the block's changes to the weights and the buffers, and then frees the checkpoint's copy."""
        call, self._call = self._call, None
        before = call and digests.checksum(model.parameters())
        buffers: list[tuple[Any, str]] = [(m._buffers, name) for m in model.modules() for name in m._buffers]
        own = [(at, name, at[name].clone()) for at, name in buffers if _is_worth_a_copy(name, at[name])]
        yield
        if call and before != digests.checksum(model.parameters()):
            call()
        for holder, name, saved in own:  # also after the load, which has those of rank 0
            if is_like(holder.get(name), saved):
                holder[name].detach().copy_(saved)
            else:
                holder[name] = saved


def _is_worth_a_copy(name: str, buffer: Any) -> bool:
    is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_inference()
    return is_plain and not quantized.is_weight(name, buffer)


def settings_of(optimizers: list[Any]) -> Callable[[], None]:
    """Returns a function that restores the optimizers' current settings, such as their learning rates.

    A hook that runs again on resuming would otherwise change them twice.
    """
    groups = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]

    def go_back() -> None:
        for group, saved in groups:
            group.update(saved)

    return go_back
