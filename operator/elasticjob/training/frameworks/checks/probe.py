"""Tests whether a script's loss depends on the other ranks, by computing it again in two simulated worlds.

A collective that only reports a metric leaves the loss and the buffers alone. One that gathers negatives for a
contrastive loss does not.
"""

import io
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from elasticjob.training.frameworks.checks import taint
from elasticjob.training.frameworks.checks.graphs import BackwardCode
from elasticjob.training.frameworks.checks.own_values import OwnValues
from elasticjob.training.frameworks.checks.world import LoopPhase, Simulated, World
from elasticjob.training.frameworks.patches import do_nothing, replaced, replaced_open
from elasticjob.training.frameworks.script_state import values
from elasticjob.training.frameworks.script_state.values import Name, Summary, Values
from elasticjob.training.groups import messages
from elasticjob.training.model_state import generators

_MOST_NOISE = 1e-3  # as a share of the loss, between two runs of the same computation
_TESTS_FOR_NAN = {"isnan", "isfinite"}

is_probing = False  # tells the code that records a script's samples that this pass is a repetition


class _Result(NamedTuple):
    loss: float  # plus the norms of its gradients, if the script's own code runs in the backward pass
    summary: Summary


class Probe:
    """Repeats a pass a few times, mostly without its gradients, and then undoes all that it has changed."""

    def __init__(
        self, model: nn.Module, world: World, state: Values, ddp: Any, is_sharded: bool, own: OwnValues
    ) -> None:
        self._own = own
        self._world, self._values, self._ddp, self.is_sharded = world, state, ddp, is_sharded
        self.backward_code = BackwardCode(model)
        self._functions: dict[CodeType, bool] = {}  # the script's that have run in a pass
        self.from_others: set[Name] = set()  # the values that have been found to depend on the other ranks

    def find_dependence(self, one_pass: Callable[[], Any], by_rank: set[Name], is_thorough: bool) -> str | None:
        """Returns a sentence on what depends on the other ranks, or None if nothing does.

        `by_rank` names the values that differ by rank. Those that depend on the other ranks are added to it. A
        thorough probe also looks for what would depend on them only at another step.
        """
        if self.is_sharded and self.any_rank(self.backward_code.is_found and bool(self._world.asked)):
            return "It has code of its own in its backward pass, which can't be repeated under FSDP"
        rank, size = dist.get_rank(), dist.get_world_size()
        here, elsewhere = Simulated(rank, size), Simulated(size, size + 1, offset=1)
        with taint.tracing(self._functions) if is_thorough else nullcontext():
            usual = self._run(one_pass, here, set())
        if self.any_rank(bool(self._world.asked)):
            other = self._run(one_pass, elsewhere, set())
            is_dependent = self._differ(usual, other, lambda: self._run(one_pass, here, set()))
            if is_dependent or (is_thorough and self._reacts_to_nan(one_pass, here, usual)):
                return "Its loss depends on the other ranks"
            changed = values.differences(usual.summary, other.summary)
            for name in sorted(name for name in changed if name[0] == values.BUFFER):
                return f"It updates {self._values.label(name)} from the other ranks"
            by_rank |= changed
            self.from_others |= changed
        uses = {name: self._own.find_use(name, self._functions) for name in by_rank if is_thorough}
        used = {name for name, place in uses.items() if place} - self.from_others
        by_rank = by_rank - (self._own.claim(used, self._functions) - self.from_others)
        if self.any_rank(bool(by_rank)):
            disturbed = self._run(one_pass, here, by_rank)
            if self._differ(usual, disturbed, lambda: self._run(one_pass, here, set())):
                labels = ", ".join(sorted(map(self._values.label, by_rank))[:2])
                return f"Its loss depends on a value that each rank keeps for itself ({labels})"
        for name in sorted(by_rank):
            if place := uses.get(name):
                return f"Its loss may use {self._values.label(name)}, which each rank keeps for itself, at {place}"
        return None

    def any_rank(self, is_true: bool) -> bool:
        """Returns `is_true` or, under FSDP, whether it is true on any rank.

        There every pass has collectives, so all ranks must probe together.
        """
        return any(messages.gather(is_true)) if self.is_sharded else is_true

    def _reacts_to_nan(self, one_pass: Callable[[], Any], here: Simulated, usual: _Result) -> bool:
        """Whether a NaN from other ranks changes the loss.

        That finds a term whose weight is still zero in a warm-up, and a step that has been skipped because some rank's
        loss has spiked. It is not tried under FSDP, where the NaN would reach the gradients, nor on a script that looks
        for NaN itself and would raise the alarm.
        """
        looks_for_nan = any(_TESTS_FOR_NAN & {*code.co_names} for code in self._functions)
        if self.is_sharded or looks_for_nan or not math.isfinite(usual.loss):
            return False
        with suppress(Exception, SystemExit):  # a metric may be turned into an integer
            other = self._run(one_pass, here._replace(size=here.size + 1, offset=math.nan), set())
            return self._differ(usual, other, lambda: self._run(one_pass, here, set()))
        return False

    def _differ(self, usual: _Result, other: _Result, repeat: Callable[[], _Result]) -> bool:
        """Whether two losses differ by more than a plain repetition does, since a GPU may sum in any order."""
        difference = abs(usual.loss - other.loss) if math.isfinite(usual.loss) else 0
        if not self.any_rank(difference != 0):
            return False
        noise = min(10 * abs(usual.loss - repeat().loss), _MOST_NOISE * abs(usual.loss))
        return not (difference == 0 or difference <= noise)

    def _run(self, one_pass: Callable[[], Any], world: Simulated, disturbed: set[Name]) -> _Result:
        backward, losses = torch.autograd.backward, list[float]()

        def note_loss(loss: Tensor, *arguments: Any, **keywords: Any) -> None:
            losses.append(float(loss.detach().double().sum()))
            if self.is_sharded:  # FSDP's forward pass must have its backward pass
                with replaced(torch.autograd, backward=backward):
                    backward(loss * 0, *arguments, **keywords)
            elif self.backward_code.is_found:  # this leaves the gradients alone, and DDP's hooks with them
                weights = [weight for weight in self._ddp.parameters() if weight.requires_grad]
                gradients = torch.autograd.grad(loss, weights, allow_unused=True)
                losses.extend(float(gradient.norm()) for gradient in gradients if gradient is not None)

        with ExitStack() as stack:
            stack.callback(self._values.remember())
            for context in (generators.kept(), quietly(), self._world.during(LoopPhase.PASS)):
                stack.enter_context(context)
            stack.enter_context(replaced(torch.autograd, backward=note_loss))
            if self._ddp is not None:  # its forward pass has collectives of its own
                stack.enter_context(replaced(self._ddp, forward=_unwrapped(self._ddp)))
            if hasattr(torch.compiler, "set_stance"):  # since torch 2.6
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._values.disturb(disturbed)
            stack.enter_context(replaced(self._world, simulated=world))
            stack.enter_context(replaced(sys.modules[__name__], is_probing=True))
            one_pass()
            return _Result(sum(losses), self._values.summary())


def _unwrapped(ddp: nn.Module) -> Callable[..., Any]:
    return lambda *arguments, **keywords: ddp.get_submodule("module")(*arguments, **keywords)


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps a repeated pass from printing, logging and writing to files a second time."""
    open_file, save, level, stack = io.open, torch.save, logging.root.manager.disable, ExitStack()
    prober = threading.current_thread()

    def is_in_the_background() -> bool:
        return (thread := threading.current_thread()) is not prober and thread.name.startswith("elasticjob-")

    def save_nothing(*arguments: Any, **keywords: Any) -> None:
        if is_in_the_background():  # a checkpoint's record
            save(*arguments, **keywords)

    def open_without_writing(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        if isinstance(file, int) or not {*mode} & {*"wax"} or is_in_the_background():
            return open_file(file, mode, *arguments, **keywords)
        if "b" in mode or not Path(file).exists():
            return open_file(os.devnull, mode.replace("x", "w"), *arguments, **keywords)
        log = open_file(file, "a", *arguments, **keywords)  # the script may keep it, and write to it in later steps
        stack.enter_context(replaced(log, write=len, writelines=do_nothing))
        return log

    with stack, redirect_stdout(io.StringIO()), replaced_open(open_without_writing), replaced(torch, save=save_nothing):
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, level)
        yield
