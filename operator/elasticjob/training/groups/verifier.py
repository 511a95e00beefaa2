"""Verifies that no rank has aborted the NCCL collectives whose results this rank is about to use.

An aborted collective raises nothing and leaves garbage, and it still signals its peers. So a rank that has not heard of
the abort sees a successful collective. If it stepped on that, it would be the furthest ahead, and so the donor. The
ranks therefore vote with a barrier over gloo, which does raise. Each votes only once its own collectives have ended
without an abort, and the vote ends only when all have voted.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import utils

from elasticjob.training.errors import Interrupted
from elasticjob.training.groups import messages, nccl, threads
from elasticjob.training.groups.group import Group
from elasticjob.training.model_state import trees


class Verifier:
    """One rank's votes in one round. All ranks must verify at the same points. Without NCCL it does nothing."""

    def __init__(self, group: Group | None) -> None:
        self._group = group if group and group.gpu else None
        self._verified: int | None = None
        self.doubts_parameters = False  # a broadcast has overwritten them, and has not been verified

    def verify(self, exchange: Callable[[], bool] = lambda: False) -> None:
        """Raises unless every collective so far has succeeded on all ranks.

        `exchange` returns whether it has gathered something from all ranks, which then serves as the vote. A rank that
        has started no collective since its last vote has nothing to check, and does not wait for the barrier.
        """
        if self._group is None:
            exchange()
            return
        started = nccl.collectives_started()
        if started is not None and started == self._verified:
            if not (exchange() or self._group.severed):
                messages.begin_barrier()
            return
        nccl.wait()
        if self._group.severed:
            raise Interrupted
        if not exchange():
            threads.wait(messages.begin_barrier())
        self._verified, self.doubts_parameters = started, False

    @contextmanager
    def guarding_ddp(self) -> Iterator[None]:
        """Has DistributedDataParallel's first broadcast go into copies, which are verified before they are used.

        It would otherwise overwrite the parameters, and the loss of rank 0 just then would leave no rank a holder.
        """
        original, group = utils._sync_params_and_buffers, self._group

        def broadcast(process_group: Any, tensors: list[Tensor], bucket_bytes: int, source: int) -> None:
            if group and process_group.size() != group.size:  # the other ranks would not vote
                self.doubts_parameters = True
                original(process_group, tensors, bucket_bytes, source)
                return
            for bucket in trees.buckets(tensors, bucket_bytes):
                copies = [tensor.clone() for tensor in bucket]
                original(process_group, copies, bucket_bytes, source)
                self.verify()
                torch._foreach_copy_(bucket, copies)

        utils._sync_params_and_buffers = broadcast if group else original  # type: ignore[assignment]
        try:
            yield
        finally:
            utils._sync_params_and_buffers = original
