"""Checks that each pass only adds to the gradients, which below the full size include other virtual ranks' passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import replaced
from elasticjob.training.frameworks.script_state.tensors import OutsideTensors
from elasticjob.training.model_state.samples import Sample

_OF_WEIGHTS = "The script changes weights for each batch", "Do that after the optimizer's step"
_OF_OUTSIDE = "A training step changes a tensor outside the model", "Do that after the optimizer's step"
_OF_GRADIENTS = "The script changes gradients between a step's passes", "Do that just before the optimizer's step"


class Gradients:
    """Watches the weights and the gradients of one model, from a step's first pass until its gradients are reduced."""

    def __init__(self, model: nn.Module, outside: OutsideTensors, is_sharded: bool) -> None:
        self._outside = outside
        self._parameters, self._is_sharded = list(model.parameters()), is_sharded
        self._weights = Sample([] if is_sharded else self._parameters)  # FSDP swaps its weights in and out
        self._marked: tuple[list[Tensor | None], list[int], Sample] | None = None
        self._findings: list[tuple[Tensor, tuple[str, str]]] = []  # whether each fault has occurred, on the device

    def begin_round(self) -> None:
        self._marked, self._findings = None, []

    def end_step(self) -> None:
        """Raises if some pass of the step has changed weights or gradients. Only this waits for the GPU."""
        findings, self._findings = self._findings, []
        self.forget()
        if findings and torch.stack([found.to(findings[0][0].device) for found, _ in findings]).any():
            raise UnsupportedScript(*next(words for found, words in findings if found))

    def forget(self) -> None:
        """Stops watching the gradients, because they have been reduced or dropped."""
        self._marked = None

    @contextmanager
    def one_pass(self, is_thorough: bool, after_backward: Callable[[], None]) -> Iterator[None]:
        """Watches a pass. Without `is_thorough` it only counts backward calls, which needs no GPU synchronization."""
        backward, has_run = torch.autograd.backward, False

        def backward_once(*arguments: Any, **keywords: Any) -> None:
            nonlocal has_run
            if has_run:
                raise UnsupportedScript("A training step has two backward passes", "Add their losses up, and use one")
            has_run = True
            self._check()
            with replaced(torch.autograd, backward=backward):  # activation checkpointing may call it again
                backward(*arguments, **keywords)
            self.forget()
            after_backward()
            if is_thorough:
                self._mark()

        with self.keeping_weights() if is_thorough else nullcontext(), replaced(torch.autograd, backward=backward_once):
            yield
        self._check()
        if self._is_sharded:  # FSDP moves its gradients as a pass begins
            self.forget()

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """Finds out if the block changes any weights, because that change would be made once for each virtual rank."""
        self._weights.take()
        outside = self._outside.watch()
        yield
        self._findings += [(found, _OF_OUTSIDE) for found in outside()]
        self._findings += [(found, _OF_WEIGHTS) for found in self._weights.differences()]

    def sample(self) -> Sample:
        """Returns a sample of the gradients' current elements."""
        sample = Sample([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        sample.take()
        return sample

    def _mark(self) -> None:
        gradients = [parameter.grad for parameter in self._parameters]
        self._marked = gradients, _versions(gradients), self.sample()

    def _check(self) -> None:
        if self._marked is None:
            return
        gradients, versions, sample = self._marked
        are_in_place = all(p.grad is gradient for p, gradient in zip(self._parameters, gradients, strict=True))
        if not (are_in_place and versions == _versions(gradients)):
            raise UnsupportedScript(*_OF_GRADIENTS)
        self._findings += [(found, _OF_GRADIENTS) for found in sample.differences()]


def _versions(gradients: list[Tensor | None]) -> list[int]:
    return [gradient._version for gradient in gradients if gradient is not None]
