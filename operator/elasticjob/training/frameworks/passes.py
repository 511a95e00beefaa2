"""Lets fewer ranks compute the gradient of a run at the full size.

A *pass* is the forward and backward computation of one micro-batch. Each process runs one for each of its virtual
ranks, exactly as that rank would, and the sum of all gradients is divided by the full size.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from elasticjob.training import callers
from elasticjob.training.compat import process_groups
from elasticjob.training.compat.ddp import broadcast_buffers
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.batches import local_virtual_ranks
from elasticjob.training.frameworks.patches import do_nothing, replaced
from elasticjob.training.frameworks.script_state.attributes import Attributes
from elasticjob.training.groups import nccl
from elasticjob.training.model_state import quantized, trees

Result = TypeVar("Result")

_BUCKET_BYTES = 32 << 20


class Passes:
    """Runs one process's passes in a round below the full size. At the full size, the framework's DDP does it all."""

    def __init__(self, ddp: Any, full_size: int, attributes: Attributes, optimizers: Iterable[Any] = ()) -> None:
        self._ddp, self._full_size, self._attributes = ddp, full_size, attributes
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self.is_padding = False  # during a pass whose gradients are thrown away

    def make(self, one_pass: Callable[[int], Result], prepare: Callable[[int], None] = do_nothing) -> list[Result]:
        """Calls `one_pass` with the index of each local virtual rank, accumulating gradients without reducing them.

        `prepare` is called before each pass after the first, and its changes to the state are undone.
        """
        ddp, count = self._ddp, len(local_virtual_ranks(self._full_size))
        if ddp.will_sync_module_buffers():
            broadcast_buffers(ddp)  # here, since in the forward pass it would count as the script's collective
        ddp.require_forward_param_sync = False
        with ddp.no_sync():
            go_back, started = self._remember(), collectives_started()
            results = [one_pass(0)]
            has_collectives = collectives_started() != started
            keep_the_first = self._remember()
            for place in range(1, count):
                prepare(place)
                go_back()
                results.append(one_pass(place))
            if has_collectives and count * dist.get_world_size() < self._full_size:
                prepare(0)
                self._run_padding_microbatch(one_pass)
            keep_the_first()
        return results

    def reduce(self) -> None:
        """All-reduces the accumulated gradients, so that every rank has the mean over all virtual ranks."""
        parameters = [parameter for parameter in self._ddp.parameters() if parameter.requires_grad]
        uses = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32, device="cpu")
        dist.all_reduce(uses)
        by_kind: dict[Any, list[Tensor]] = {}
        for parameter, count in zip(parameters, uses.tolist(), strict=True):
            if count:  # one that no rank has used keeps no gradient, so that the optimizer leaves it alone
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                by_kind.setdefault((parameter.device, parameter.dtype), []).append(parameter.grad)
        for bucket in (found for alike in by_kind.values() for found in trees.buckets(alike, _BUCKET_BYTES)):
            flat = torch.cat([gradient.reshape(-1) for gradient in bucket]).div_(self._full_size)
            dist.all_reduce(flat)
            for gradient, piece in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                gradient.copy_(piece.view(gradient.shape))
        self._ddp.require_forward_param_sync = True

    def _run_padding_microbatch(self, one_pass: Callable[[int], Any]) -> None:
        """Runs forward and backward and discards the gradients, so that all ranks issue the same collectives."""
        gradients = {parameter: parameter.grad for parameter in self._ddp.parameters()}
        self._ddp.zero_grad()
        self.is_padding = True
        try:
            one_pass(0)
        finally:
            self.is_padding = False
        for parameter, gradient in gradients.items():
            parameter.grad = gradient

    def _remember(self) -> Callable[[], None]:
        """Returns a function that restores the current buffers, attributes and optimizer settings.

        Each virtual rank must start from the same ones.
        """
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


class ShardedPasses(Passes):
    """Runs the passes under FSDP, where each has collectives and averages the gradients over the real ranks."""

    def make(self, one_pass: Callable[[int], Result], prepare: Callable[[int], None] = do_nothing) -> list[Result]:
        size, count = dist.get_world_size(), len(local_virtual_ranks(self._full_size))
        go_back = self._remember()
        with _weighing_losses(size / self._full_size):
            results = [one_pass(0)]
            keep_the_first = self._remember()
            for place in range(1, count):
                prepare(place)
                go_back()
                results.append(one_pass(place))
        if count * size < self._full_size:  # other ranks have one more
            prepare(0)
            with _weighing_losses(0):
                one_pass(0)
        keep_the_first()
        return results

    def reduce(self) -> None:
        """Does nothing, because FSDP has reduced the gradients in each pass."""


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
    """Refuses a DistributedDataParallel that does anything but average all gradients, as `Passes.reduce` does."""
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
