"""Ends a script that is about to save weights which are no longer finite, or which NaN gradients keep from training.

That save would replace the last checkpoint that is worth having, and the job would succeed with a useless model.
"""

import functools
import math
import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from elasticjob.agent.in_worker.checkpoint_calls import Save

_LEAST_SCALE = 2.0**-14  # below it, float16 rounds a gradient of 0.0005 to zero, and only one of over 10⁹ overflows


class NotFinite(BaseException):
    """The trained weights have become NaN or infinite, or such gradients have made a GradScaler collapse."""

    __module__ = "elasticjob"


class FiniteCheck:
    """Checks one process's saves. `exit_with` must end the process, so that none of the script's handlers saves."""

    def __init__(self, exit_with: Callable[[BaseException], NoReturn]) -> None:
        self._exit_with, self._optimizers = exit_with, weakref.WeakValueDictionary[int, Any]()
        self._pid: int | None = None  # of the process that trains
        self._scaler: Any = None  # the latest to be used, until its optimizer steps without it
        self._scaled_optimizer: int | None = None  # its id

    def watch_optimizers(self) -> None:
        def note(optimizer: Any, *_: Any) -> None:
            self._optimizers[id(optimizer)], self._pid = optimizer, os.getpid()
            if id(optimizer) == self._scaled_optimizer:
                self._scaler = None

        register_optimizer_step_post_hook(torch._disable_dynamo(note))

    def watch_scalers(self, module: Any) -> None:
        step = module.GradScaler.step

        @functools.wraps(step)
        def step_and_note(scaler: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
            result = step(scaler, optimizer, *arguments, **keywords)
            if not torch.compiler.is_compiling():
                self._scaler, self._scaled_optimizer, self._pid = scaler, id(optimizer), os.getpid()
            return result

        module.GradScaler.step = step_and_note

    def before_save(self, save: Save) -> None:
        """Ends the process if its training has gone wrong."""
        if os.getpid() != self._pid:  # OpenMP would hang in a forked child
            return
        if problem := self._collapse() or self._divergence(save):
            self._exit_with(NotFinite(f"{problem}, so {save.path or 'a checkpoint'} was not written."))

    def _collapse(self) -> str:
        """Describes a GradScaler that has taken NaN for overflows.

        It skips those steps, so the weights stay finite. Once the NaN has passed, the gradients underflow instead.
        """
        state = self._scaler.state_dict() if self._scaler else {}
        if not state or state["scale"] >= _LEAST_SCALE:
            return ""
        return f"NaN or infinite gradients have made the GradScaler's scale fall to {state['scale']:.2g}"

    def _divergence(self, save: Save) -> str:
        """Describes the weights if both they and the save have NaN or +inf.

        Either alone is in order: a metric may be NaN, and a script may save a good copy after it has diverged.
        """
        if not any(_has_diverged(tensor) for tensor in save.contents.tensors if tensor.numel() > 1):
            return ""
        groups = (group for optimizer in list(self._optimizers.values()) for group in optimizer.param_groups)
        trained = (parameter for group in groups for parameter in group["params"] if parameter.requires_grad)
        return "The weights have become NaN or infinite" if any(map(_has_diverged, trained)) else ""


def _has_diverged(tensor: Any) -> bool:
    """Whether it has NaN or +inf. A parameter that masks scores has -inf on purpose."""
    local = getattr(tensor, "_local_tensor", tensor).detach()  # a DTensor's own shard needs no collective
    is_readable = type(local) is torch.Tensor and local.layout == torch.strided and not local.is_meta
    if not (is_readable and local.is_floating_point() and local.element_size() > 1 and local.numel()):
        return False
    return local.untyped_storage().nbytes() > 0 and not local.max().item() < math.inf  # FSDP frees some storages
