"""Keeps gradients that are NaN or infinite from reaching the weights, and finds which ranks they come from.

The reduction spreads them to other ranks. So the operator has the step repeated, and each rank then looks at its own.
"""

import functools
import inspect
import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from elasticjob.training import callers
from elasticjob.training.compat import functions
from elasticjob.training.errors import StepNotFinite
from elasticjob.training.groups import messages
from elasticjob.training.groups.exchange import Message
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.model_state.sharding import local


class FiniteGradients:
    """Checks one round's steps. The operator names a step to trace, and those to skip."""

    def __init__(self, replica: Replica, traced_step: int = 0, skipped_steps: Collection[int] = ()) -> None:
        self._replica, self._traced_step, self._skipped_steps = replica, traced_step, skipped_steps
        self._hooks = ExitStack()
        self._nodes: list[Any] = []  # of autograd, which keeps one only while something refers to it
        self._checked: set[int] = set()  # the optimizers, in this step
        self._are_finite: Callable[[], bool] | None = None  # while a check is under way
        self._are_all_finite: bool | None = None  # if the vote has said so
        self._is_source = False

    def begin_step(self) -> None:
        """Watches this rank's own gradients if the next step is the one to trace."""
        self.close()
        self._checked.clear()
        if self._step == self._traced_step:
            note = functions.outside_graphs(lambda own: self._note(own))
            self._nodes = [_node_of(p) for p in self._replica.optimized_parameters() if p.is_floating_point()]
            for node in self._nodes:
                self._hooks.enter_context(node.register_prehook(note))

    def close(self) -> None:
        self._hooks.close()
        self._nodes = []

    def begin_check(self, optimizer: Optimizer) -> None:
        """Begins to check the optimizer's gradients. The vote comes next, which waits for the GPU anyway."""
        is_left_out = self._step in self._skipped_steps or _may_deal_with_them(optimizer)
        if not (is_left_out or id(optimizer) in self._checked):  # a line search may overshoot later
            self._checked.add(id(optimizer))
            gradients = _plain(parameter.grad for parameter in _parameters_of(optimizer))
            norm, self._are_all_finite = _begin_norm(gradients), None
            # A norm may overflow by itself.
            self._are_finite = functools.cache(lambda: math.isfinite(norm()) or _are_finite(gradients))

    def message(self) -> Message:
        """Returns this rank's result for the vote, so that all ranks undo the step if one must."""

        def receive(rows: Tensor) -> None:
            self._are_all_finite = bool(rows.all())

        are_finite = self._are_finite is None or self._are_finite()
        return Message(torch.tensor([are_finite], dtype=torch.uint8, device="cpu"), receive)

    def end_check(self, optimizer: Optimizer) -> None:
        """Raises `StepNotFinite` for bad gradients. The vote before it has ruled out an abort's garbage."""
        are_finite, self._are_finite = self._are_finite, None
        if self._step in self._skipped_steps:  # the optimizer then has nothing to apply
            for parameter in _parameters_of(optimizer):
                parameter.grad = None
            self._replica.mend_buffers()
        elif are_finite and self._step == self._traced_step:
            self._trace(are_finite())
        elif are_finite:
            must_ask = self._are_all_finite is None and self._replica.is_sharded
            if self._are_all_finite is False or not (all(messages.gather(are_finite())) if must_ask else are_finite()):
                raise StepNotFinite(self._step)

    @property
    def _step(self) -> int:
        return self._replica.step + 1

    def _note(self, gradients: Iterable[Tensor | None]) -> None:
        self._is_source |= not _are_finite(_plain(gradients))

    def _trace(self, are_finite: bool) -> None:
        rows = messages.gather([are_finite, self._is_source, os.environ.get("ELASTICJOB_POD_NAME", "")])
        if all(finite for finite, _, _ in rows):
            return
        # If the copies of one reduction differ, they have gone bad since.
        differ = any(finite for finite, _, _ in rows) and not self._replica.is_sharded
        sources = {rank: pod for rank, (finite, own, pod) in enumerate(rows) if (not finite if differ else own)}
        raise StepNotFinite(self._step, sources)


def _node_of(parameter: Tensor) -> Any:
    """Returns the node that accumulates its gradient, also if the script unfreezes it only within the step."""
    is_trained = parameter.requires_grad
    node = get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(is_trained)
    return node


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _may_deal_with_them(optimizer: Optimizer) -> bool:
    """Whether a GradScaler has handed its decision to a fused optimizer, or the script's own code has yet to run."""
    has_hooks = bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))
    kind: type = type(optimizer)
    return has_hooks or getattr(optimizer, "found_inf", None) is not None or _has_the_scripts_step(kind)


@functools.cache
def _has_the_scripts_step(kind: type) -> bool:
    steps = (inspect.unwrap(vars(base)["step"]) for base in kind.__mro__ if "step" in vars(base))
    return any(map(callers.is_the_scripts, steps))


def _plain(gradients: Iterable[Tensor | None]) -> list[Tensor]:
    own = (local(gradient) for gradient in gradients if gradient is not None)
    return [found._values() if found.is_sparse else found for found in own if type(found) is Tensor]


def _are_finite(tensors: list[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)


def _begin_norm(gradients: list[Tensor]) -> Callable[[], float]:
    """Begins to sum the gradients' norms, and returns a function that gives the sum. Only that may wait for a GPU."""
    by_device, sums, copies = defaultdict[torch.device, list[Tensor]](list), [], []
    for gradient in gradients:
        by_device[gradient.device].append(gradient)
    for device, alike in by_device.items():
        with torch.no_grad():
            parts = [own.sum() for own in alike] if device.type == "cpu" else functions.norms(alike)  # the faster
            sums.append(torch.stack(parts).sum().to("cpu", non_blocking=device.type == "cuda"))
        if device.type == "cuda":
            copies.append(torch.cuda.current_stream(device).record_event())

    def result() -> float:
        for copy in copies:
            if not copy.query():
                copy.synchronize()
        return sum(map(float, sums))

    return result
