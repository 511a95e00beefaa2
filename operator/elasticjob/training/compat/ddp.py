"""Wraps DistributedDataParallel's broadcasts, and detaches it from its group."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.distributed import utils
from torch.nn.parallel import DistributedDataParallel


def wrapping_first_broadcast(wrapper: Callable[..., None]) -> AbstractContextManager[None]:
    """Has a new DDP call `wrapper(broadcast, group, tensors, bucket_bytes, source)` in place of `broadcast`."""
    return _wrapping(utils, "_sync_params_and_buffers", wrapper)


def wrapping_buffer_broadcast(wrapper: Callable[..., None]) -> AbstractContextManager[None]:
    """Has each forward pass call `wrapper(broadcast, ddp, tensors, ...)` in place of `broadcast`."""
    return _wrapping(DistributedDataParallel, "_distributed_broadcast_coalesced", wrapper)


def broadcast_buffers(ddp: DistributedDataParallel) -> None:
    ddp._sync_buffers()


def rebuild_buckets(ddp: DistributedDataParallel) -> None:
    """Does now what the forward pass after the first reduction would do. That has a collective."""
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def release(ddp: DistributedDataParallel) -> None:
    """Detaches a DDP from its group. It would otherwise keep reducing there, and keep the group's threads alive."""
    if hasattr(ddp, "reducer"):
        ddp._remove_autograd_hooks()
        for name in ("reducer", "logger", "process_group"):
            vars(ddp).pop(name, None)


@contextmanager
def _wrapping(owner: Any, name: str, wrapper: Callable[..., None]) -> Iterator[None]:
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> None:
        wrapper(original, *arguments, **keywords)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, original)
