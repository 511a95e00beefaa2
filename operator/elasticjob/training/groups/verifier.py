"""Verifies that no rank has aborted the NCCL collectives whose results this rank is about to use.

An aborted collective raises nothing and leaves garbage, and it still signals its peers. So a rank that has not heard of
the abort sees a successful collective. If it stepped on that, it would be the furthest ahead, and so the donor. The
ranks therefore vote with a barrier over gloo, which does raise. Each votes only once its own collectives have ended
without an abort, and the vote ends only when all have voted.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from elasticjob.training.compat import ddp, functions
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

    @property
    def is_needed(self) -> bool:
        return self._group is not None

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
            if not (exchange() or self._group.scope.is_aborted):
                messages.begin_barrier()
            return
        nccl.wait()
        if self._group.scope.is_aborted:
            raise Interrupted
        if not exchange():
            threads.wait(messages.begin_barrier())
        self._verified, self.doubts_parameters = started, False

    def guarding_ddp(self) -> AbstractContextManager[None]:
        """Has DistributedDataParallel's first broadcast go into copies, which are verified before they are used.

        It would otherwise overwrite the parameters, and the loss of rank 0 just then would leave no rank a holder.
        """
        if not (group := self._group):
            return nullcontext()

        def into_copies(broadcast: Any, of_ddp: Any, tensors: list[Tensor], bucket_bytes: int, source: int) -> None:
            if of_ddp.size() != group.size:  # the other ranks would not vote
                self.doubts_parameters = True
                broadcast(of_ddp, tensors, bucket_bytes, source)
                return
            for bucket in trees.buckets(tensors, bucket_bytes):
                copies = [tensor.clone() for tensor in bucket]
                broadcast(of_ddp, copies, bucket_bytes, source)
                self.verify()
                functions.copy_each(bucket, copies)

        return ddp.wrapping_first_broadcast(into_copies)
