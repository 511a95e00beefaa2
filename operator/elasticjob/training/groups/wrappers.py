"""Moves a DistributedDataParallel from one process group to the next."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn.parallel import DistributedDataParallel

_CAN_SKIP_BROADCAST = "init_sync" in inspect.signature(DistributedDataParallel.__init__).parameters  # torch 2.6


def release(wrapper: DistributedDataParallel) -> None:
    """Detaches it from its group. It would otherwise go on reducing there, and keep the group's threads alive."""
    if hasattr(wrapper, "reducer"):
        wrapper._remove_autograd_hooks()
        for name in ("reducer", "logger", "process_group"):
            vars(wrapper).pop(name, None)


class Renewable:
    """The wrapper that a framework has made. The framework and the script keep references to that very object."""

    def __init__(self) -> None:
        self.wrapper: DistributedDataParallel | None = None
        self._arguments: tuple[Any, ...] = ()
        self._keywords: dict[str, Any] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Notes the last wrapper that is made meanwhile, with its arguments."""
        make: Any = DistributedDataParallel.__init__

        def note_and_make(wrapper: DistributedDataParallel, *arguments: Any, **keywords: Any) -> None:
            self.wrapper, self._arguments, self._keywords = wrapper, arguments, keywords
            make(wrapper, *arguments, **keywords)

        DistributedDataParallel.__init__ = note_and_make  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            DistributedDataParallel.__init__ = make  # type: ignore[method-assign]

    def renew(self, reduces: bool) -> None:
        """Sets the wrapper up for the default group. All ranks must have the same parameters already."""
        if (wrapper := self.wrapper) is None:
            return
        hooks = wrapper._comm_hooks
        keywords: dict[str, Any] = self._keywords | ({"init_sync": False} if _CAN_SKIP_BROADCAST else {})
        if not reduces:
            keywords["static_graph"] = False  # which reduces in its first pass, even under no_sync
        DistributedDataParallel.__init__(wrapper, *self._arguments, **keywords)
        for hook, state in hooks:
            wrapper.register_comm_hook(state, hook)
