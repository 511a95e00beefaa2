"""Lets fewer processes compute the gradient of a run at the full size.

A *pass* is the forward and backward computation of one micro-batch. Each runs exactly as on its virtual rank, and adds
to the process's gradients. DDP reduces those in the process's last pass of a step.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from elasticjob.training import callers
from elasticjob.training.compat import process_groups
from elasticjob.training.compat.ddp import rebuild_buckets
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import do_nothing, replaced
from elasticjob.training.frameworks.script_state.attributes import Attributes
from elasticjob.training.frameworks.virtual import lending
from elasticjob.training.frameworks.virtual.buckets import Buckets
from elasticjob.training.frameworks.virtual.loans import loans
from elasticjob.training.frameworks.virtual.ranks import VirtualRank, VirtualRanks
from elasticjob.training.groups import nccl
from elasticjob.training.groups.wrappers import Renewable
from elasticjob.training.model_state import generators, quantized


class Pass(NamedTuple):
    """Describes a pass below the full size."""

    rank: int  # the virtual one
    is_one_of_several: bool  # for this micro-batch, in this process
    reduces: bool = False  # DDP or FSDP has collectives in it
    is_padding: bool = False  # its gradients are thrown away
    after_backward: Callable[[], None] = do_nothing


OnePass = Callable[[Any, Pass], None]  # it is given the batch
Prepare = Callable[[Any], Any]  # it returns the batch, after the hooks that the framework runs for the first rank alone


class Passes:
    """Runs one process's passes in a round below the full size. At the full size, the framework's DDP does it all."""

    def __init__(
        self, ddp: Any, ranks: VirtualRanks, attributes: Attributes, optimizers: Iterable[Any], buckets: Buckets
    ) -> None:
        self._buckets = buckets
        self._steps, self._is_first_batch = 0, True
        self._ddp, self._ranks, self._attributes = ddp, ranks, attributes
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._loans = loans(ranks.full_size, dist.get_world_size())

    def make(self, batches: list[Any], one_pass: OnePass, prepare: Prepare = lambda batch: batch) -> None:
        """Has one micro-batch of each local rank trained on, here or by a borrower, and trains on any that it borrows.

        What `prepare` changes in the state is undone.
        """
        ddp, own, lent = self._ddp, list(zip(self._ranks.local, batches, strict=True)), next(self._loans)
        lender = next((lender for lender, borrower in lent.items() if borrower == dist.get_rank()), None)
        self._ranks.values.drop_changed()
        # These two come first, since in a forward pass their collectives would count as the script's.
        may_rebuild, self._is_first_batch = self._is_first_batch and self._steps == 1, False
        with self._buckets.finding() if may_rebuild else nullcontext():
            rebuild_buckets(ddp)
        self._ranks.sync_buffers(ddp)
        take_back = lending.lend(*own.pop(), lent[dist.get_rank()]) if dist.get_rank() in lent else do_nothing
        count, reduces = len(own) + (lender is not None), ddp.require_backward_grad_sync

        def all_work() -> Iterator[tuple[VirtualRank, Any]]:
            yield from own
            if lender is not None:
                yield (borrowed := lending.borrow(lender))
                lending.give_back(borrowed[0], lender)

        def reduce_in_the_last(place: int, rank: VirtualRank, batch: Any) -> None:
            is_last = place == count - 1
            with nullcontext() if is_last else ddp.no_sync():
                is_reduced = reduces and is_last
                after_backward = do_nothing if is_reduced else self._buckets.move_in
                one_pass(batch, Pass(rank.number, count > 1, is_reduced, after_backward=after_backward))

        self._run(all_work(), count, reduce_in_the_last, prepare)
        take_back()

    def end_step(self) -> None:
        """Turns DDP's mean over the processes into the mean over all virtual ranks."""
        size, full_size = dist.get_world_size(), self._ranks.full_size
        self._buckets.scale(size / full_size)
        self._steps, self._is_first_batch = self._steps + 1, True
        self._loans = loans(full_size, size)

    def _run(
        self,
        work: Iterable[tuple[VirtualRank, Any]],
        count: int,
        run: Callable[[int, VirtualRank, Any], None],
        prepare: Prepare,
    ) -> None:
        """Runs each from the same state but for the rank's own, and keeps what the first has made of that."""
        ranks, go_back, keep_the_first = self._ranks, self._remember() if count > 1 else do_nothing, None
        for place, (rank, batch) in enumerate(work):
            with ranks.drawing(rank):
                if place:
                    keep_the_first = keep_the_first or self._remember()
                    with ranks.shown(rank):
                        batch = prepare(batch)
                    go_back()
                    ranks.statistics.write(rank.statistics)
                    ranks.values.write(rank.entry)
                run(place, rank, batch)
                ranks.values.record(rank.entry)
                rank.statistics = ranks.statistics.read() if place else None
        if keep_the_first:
            keep_the_first()

    def _remember(self) -> Callable[[], None]:
        """Returns a function that restores the current buffers, attributes and optimizer settings."""
        attributes_back = self._attributes.remember()
        settings = list(map(dict, self._groups))
        owners = (module._buffers for module in self._ddp.modules())
        live = ((owner, name, b) for owner in owners for name, b in owner.items() if b is not None)
        buffers = [(owner, name, b.detach().clone()) for owner, name, b in live if not quantized.is_weight(name, b)]

        def go_back() -> None:
            attributes_back()
            for group, saved in zip(self._groups, settings, strict=True):
                group.update(saved)
            for owner, name, buffer in buffers:
                if owner[name].shape == buffer.shape:  # else it is a cache that has grown
                    owner[name].detach().copy_(buffer)

        return go_back


def for_round(ddp: Renewable, ranks: VirtualRanks, attributes: Attributes, optimizers: Iterable[Any]) -> Passes | None:
    """Moves DDP to the round's group. Returns the round's passes, or None at the full size."""
    if ranks.is_full:
        ddp.renew(is_full=True)
        return None
    with (buckets := Buckets(ddp.wrapper, ddp.asks_for_views)).finding():
        ddp.renew(is_full=False)
    return Passes(ddp.wrapper, ranks, attributes, optimizers, buckets)


class ShardedPasses(Passes):
    """Runs the passes under FSDP, where each has collectives and averages the gradients over the real ranks.

    So all processes must run equally many, and lending would gain nothing.
    """

    def __init__(self, model: nn.Module, ranks: VirtualRanks, attributes: Attributes, optimizers: Iterable[Any]):
        super().__init__(model, ranks, attributes, optimizers, Buckets(model))

    def make(self, batches: list[Any], one_pass: OnePass, prepare: Prepare = lambda batch: batch) -> None:
        ranks, size = self._ranks, dist.get_world_size()
        ranks.values.drop_changed()
        with _weighing_losses(size / ranks.full_size):
            self._run(
                zip(ranks.local, batches, strict=True),
                len(batches),
                lambda _, rank, batch: one_pass(batch, Pass(rank.number, len(batches) > 1, reduces=True)),
                prepare,
            )
        if len(batches) * size < ranks.full_size:
            go_back, padding = self._remember(), Pass(dist.get_rank(), len(batches) > 1, reduces=True, is_padding=True)
            with generators.kept(), _weighing_losses(0):
                one_pass(prepare(batches[0]), padding)
            go_back()

    def end_step(self) -> None:
        """Does nothing, because each loss has been weighed."""


@contextmanager
def _weighing_losses(weight: float) -> Iterator[None]:
    backward = torch.autograd.backward

    def weigh(loss: Tensor, *arguments: Any, **keywords: Any) -> None:
        with replaced(torch.autograd, backward=backward):  # activation checkpointing may call it again
            backward(loss * weight, *arguments, **keywords)

    with replaced(torch.autograd, backward=weigh):
        yield


def rates_of(optimizers: Iterable[Any]) -> list[Any]:
    """Returns the optimizers' learning rates and their other float or tuple settings."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [value for group in groups for value in group.values() if isinstance(value, float | tuple)]


def refuse_own_reduction(ddp: Any) -> None:
    """Refuses a DistributedDataParallel that does anything but average all gradients."""
    if ddp._comm_hooks or ddp._delay_all_reduce_params:
        raise UnsupportedScript("DistributedDataParallel has a communication hook", "Use its plain all-reduce")
    if any(p.requires_grad for name, p in ddp.module.named_parameters() if name in ddp.parameters_to_ignore):
        raise UnsupportedScript("DistributedDataParallel leaves some parameters to each rank", "Let it reduce all")


def refuse_inexact_layers(model: nn.Module) -> None:
    """Raises `UnsupportedScript` if running the model's passes one after another would change the result."""
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            raise UnsupportedScript("SyncBatchNorm needs all ranks' batches at once", "Use plain BatchNorm")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise UnsupportedScript(f"The model has a sparse {type(module).__name__}", "Make it dense")
    for name, parameter in model.named_parameters():
        if any(map(callers.is_the_scripts, (parameter._post_accumulate_grad_hooks or {}).values())):
            raise UnsupportedScript(f"A hook works on the accumulated gradient of {name}", "Use register_hook")


def collectives_started() -> int:
    """Returns a count that grows with each collective of any group."""
    backends = {id(backend): backend for backend in (*process_groups.backends_for("cpu"), *nccl.backends())}
    return sum(map(process_groups.collectives_started, backends.values()))
