"""Carries torch's thread-local settings over to another thread.

A script may train inside `torch.autocast`, or after `torch.set_default_device`. A new thread has neither.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import overrides
from torch.utils import _python_dispatch as dispatch

_DEVICES = ("cpu", "cuda")


def keeps_casts() -> bool:
    """Whether the caller is inside `torch.autocast`, even a disabled one, which keeps any inner one's cache filled."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 and torch.is_autocast_cache_enabled()


class ThreadLocals:
    """The settings of the thread that constructs it."""

    def __init__(self) -> None:
        self._has_grad = torch.is_grad_enabled()
        self._casts = {on: (torch.is_autocast_enabled(on), torch.get_autocast_dtype(on)) for on in _DEVICES}
        # A cache that lasts through the optimizer's steps would keep the weights that the round began with.
        self._caches_casts = torch.is_autocast_cache_enabled() and not keeps_casts()
        self._modes: list[tuple[Any, Any]] = [
            *((overrides, mode) for mode in overrides._get_current_function_mode_stack()),
            *((dispatch, mode) for mode in dispatch._get_current_dispatch_mode_stack()),
        ]
        top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # since torch 2.8
        self._saving_hooks = top_hooks and top_hooks(True)
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Gives them to the calling thread. The modes and the hooks are taken back when the block ends."""
        if self._stream:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
        torch.set_grad_enabled(self._has_grad)
        torch.set_autocast_cache_enabled(self._caches_casts)
        for device, (is_enabled, dtype) in self._casts.items():
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        with ExitStack() as stack:
            if self._saving_hooks:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self._saving_hooks))
            for owner, mode in self._modes:
                owner._push_mode(mode)
                stack.callback(owner._pop_mode)
            yield
