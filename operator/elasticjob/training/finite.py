"""Keeps gradients that are NaN or infinite from reaching the weights, and finds which ranks they come from.

After their reduction all ranks have them. So the operator has the step repeated, and each rank then looks at its own.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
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
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.model_state.sharding import local


class FiniteGradients:
    """Checks one round's steps. The operator names a step to trace, and may say to skip it."""

    def __init__(self, replica: Replica, traced_step: int = 0, skips: bool = False) -> None:
        self._replica, self._traced_step, self._skips = replica, traced_step, skips
        self._hooks = ExitStack()
        self._nodes: list[Any] = []  # of autograd, which keeps one only while something refers to it
        self._checked: set[int] = set()  # the optimizers, in this step
        self._is_source = False

    def begin_step(self) -> None:
        """Watches this rank's own gradients if the next step is the one to trace."""
        self.close()
        self._checked.clear()
        if self._is_traced:
            trained = (p for p in self._replica.optimized_parameters() if p.requires_grad)
            self._nodes = [get_gradient_edge(parameter).node for parameter in trained]
            for node in self._nodes:
                self._hooks.enter_context(node.register_prehook(functions.outside_graphs(lambda own: self._note(own))))

    def close(self) -> None:
        self._hooks.close()
        self._nodes = []

    def begin_check(self, optimizer: Optimizer) -> Callable[[], None]:
        """Begins to check the optimizer's gradients, and returns a function that raises `StepNotFinite` for bad ones.

        Call that after the vote, which waits for the GPU anyway, and finds the garbage of an aborted collective.
        """
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self._is_traced and self._skips:
            return lambda: self._skip(parameters)
        if id(optimizer) in self._checked or _may_deal_with_them(optimizer):  # a line search may overshoot later
            return lambda: None
        self._checked.add(id(optimizer))
        gradients = _plain(parameter.grad for parameter in parameters)
        norm = _begin_norm(gradients)

        def finish() -> None:
            are_finite = math.isfinite(norm()) or _are_finite(gradients)  # a norm may overflow by itself
            if self._is_traced:
                self._trace(are_finite)
            elif not are_finite:
                raise StepNotFinite(self._replica.step + 1)

        return finish

    @property
    def _is_traced(self) -> bool:
        return self._replica.step + 1 == self._traced_step

    def _note(self, gradients: Iterable[Tensor | None]) -> None:
        self._is_source |= not _are_finite(_plain(gradients))

    def _trace(self, are_finite: bool) -> None:
        pod = os.environ.get("ELASTICJOB_POD_NAME", "") if self._is_source else None
        rows = messages.gather([are_finite, pod])
        if not all(finite for finite, _ in rows):
            sources = {rank: pod for rank, (_, pod) in enumerate(rows) if pod is not None}
            raise StepNotFinite(self._traced_step, sources)

    def _skip(self, parameters: list[Tensor]) -> None:
        """Leaves the optimizer nothing to apply, as a GradScaler's skipped step does."""
        for parameter in parameters:
            parameter.grad = None
        self._replica.mend_buffers()


def _may_deal_with_them(optimizer: Optimizer) -> bool:
    """Whether a GradScaler has handed its decision to a fused optimizer, or the script's own code has yet to run."""
    is_the_scripts = not callers.is_installed(type(optimizer).__module__) and "step" in vars(type(optimizer))
    has_hooks = bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))
    return is_the_scripts or has_hooks or getattr(optimizer, "found_inf", None) is not None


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
            sums.append(torch.stack(functions.norms(alike)).sum().to("cpu", non_blocking=device.type == "cuda"))
        if device.type == "cuda":
            copies.append(torch.cuda.current_stream(device).record_event())

    def result() -> float:
        for copy in copies:
            if not copy.query():
                copy.synchronize()
        return sum(map(float, sums))

    return result
