"""Moves a DistributedDataParallel from one process group to the next."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from elasticjob.training.compat import ddp
from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests, quantized

_BYTES_WORTH_COMPARING = 4 << 20
_CAN_SKIP_BROADCAST = "init_sync" in inspect.signature(DistributedDataParallel.__init__).parameters  # torch 2.6


def skipping_needless_broadcasts() -> AbstractContextManager[None]:
    """Makes a new DDP broadcast only the tensors that differ between ranks. After a hand-over, few do."""

    def only_differing(broadcast: Any, group: Any, tensors: list[Tensor], *rest: Any) -> None:
        is_large = sum(tensor.numel() * tensor.itemsize for tensor in tensors) >= _BYTES_WORTH_COMPARING
        if is_large and group.size() == dist.get_world_size():
            are_equal = messages.agree_on([digests.checksum([tensor]) for tensor in tensors], len(tensors))
            tensors = [tensor for tensor, is_equal in zip(tensors, are_equal, strict=True) if not is_equal]
        broadcast(group, tensors, *rest)

    return ddp.wrapping_first_broadcast(only_differing)


def sparing_quantized_weights() -> AbstractContextManager[None]:
    """Leaves those out of DDP's broadcast of buffers in each step. An abort would put garbage into their only copy."""

    def all_others(broadcast: Any, wrapper: Any, tensors: list[Tensor], *arguments: Any, **keywords: Any) -> None:
        buffers = getattr(wrapper, "named_module_buffers", {}).items()
        spared = {id(buffer) for path, buffer in buffers if quantized.is_weight(path.rpartition(".")[2], buffer)}
        if rest := [tensor for tensor in tensors if id(tensor) not in spared]:
            broadcast(wrapper, rest, *arguments, **keywords)

    return ddp.wrapping_buffer_broadcast(all_others)


class Renewable:
    """Reinitializes a framework's DDP in place in each round, as the framework and the script keep references to it."""

    def __init__(self) -> None:
        self.wrapper: DistributedDataParallel | None = None
        self._arguments: tuple[Any, ...] = ()
        self._keywords: dict[str, Any] = {}
        self.reduced: set[int] = set()  # the ids of the parameters that were not frozen as the framework made it

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records the last DDP that is constructed inside the block, with its arguments."""
        make: Any = DistributedDataParallel.__init__

        def note_and_make(wrapper: DistributedDataParallel, *arguments: Any, **keywords: Any) -> None:
            self.wrapper, self._arguments, self._keywords = wrapper, arguments, keywords
            make(wrapper, *arguments, **keywords)
            self.reduced = {id(parameter) for parameter in wrapper.parameters() if parameter.requires_grad}

        DistributedDataParallel.__init__ = note_and_make  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            DistributedDataParallel.__init__ = make  # type: ignore[method-assign]

    @property
    def asks_for_views(self) -> bool:
        return bool(self._keywords.get("gradient_as_bucket_view"))

    def renew(self, is_full: bool) -> None:
        """Reinitializes the DDP for the default group. All ranks must already have the same parameters."""
        if (wrapper := self.wrapper) is None:
            return
        hooks = wrapper._comm_hooks
        keywords: dict[str, Any] = self._keywords | ({"init_sync": False} if _CAN_SKIP_BROADCAST else {})
        keywords |= {} if is_full else {"gradient_as_bucket_view": True}
        if not is_full and keywords.get("static_graph"):  # which reduces in its first pass, even under no_sync
            keywords |= {"static_graph": False, "find_unused_parameters": True}
        DistributedDataParallel.__init__(wrapper, *self._arguments, **keywords)
        for hook, state in hooks:
            wrapper.register_comm_hook(state, hook)
