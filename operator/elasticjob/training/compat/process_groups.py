"""Reaches the backends of torch's process groups, and resets what torch remembers of them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


def gloo() -> Any:
    """Returns the default group's gloo backend."""
    return c10d._get_default_group()._get_backend(torch.device("cpu"))


def backends_for(device: str) -> list[Any]:
    """Returns the backend for that type of device of each group that has one."""
    found = []
    for group in list(c10d._world.pg_map):
        with suppress(RuntimeError):
            found.append(group._get_backend(torch.device(device)))
    return found


def count() -> int:
    return len(c10d._world.pg_map)


def collectives_started(backend: Any) -> int:
    return int(backend._get_sequence_number_for_group())


def default_timeout() -> timedelta:
    """Returns the timeout with which the default group was formed."""
    world: Any = dist.group.WORLD
    timeout: timedelta = world._get_backend(world._device_types[0]).options._timeout
    return timeout


def abort_method(backend: Any) -> Any:
    """Returns the method that aborts a backend, or None if it has none."""
    return getattr(backend, "abort", None) or getattr(backend, "_shutdown", None)  # its name before torch 2.6


def skip_shutdown() -> None:
    """Keeps `destroy_process_group` from shutting the backends down, which would wait for an abort that is stuck."""
    c10d._world.pg_names.clear()


def reset_names() -> None:
    """Resets the count by which torch names groups. A failed attempt to form one increments it on some ranks only."""
    c10d._world.group_count = 0


@contextmanager
def adopting(backend: dist.ProcessGroupGloo) -> Iterator[None]:
    """Makes torch use that as the next gloo backend it creates. The real class is then put back for its type checks."""
    names, real = vars(c10d), dist.ProcessGroupGloo

    def take_it(*_: Any, **__: Any) -> dist.ProcessGroupGloo:
        names["ProcessGroupGloo"] = real
        return backend

    names["ProcessGroupGloo"] = take_it
    try:
        yield
    finally:
        names["ProcessGroupGloo"] = real
