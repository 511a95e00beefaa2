"""Guards a script that has its own training loop and is restarted in each round.

Its saves are reported under any `resizePolicy`. Under `Auto` it is stopped if it would overwrite its checkpoint after
starting from scratch, or train separately on each node. Errors in the guard itself are ignored, so that only those two
cases can end a job.
"""

import builtins
import functools
import gc
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from elasticjob.agent.in_worker import callers, checkpoint_calls, saves, shared
from elasticjob.agent.in_worker.checkpoint_calls import AfterImport, Save
from elasticjob.agent.in_worker.resuming import ResumeCheck, Start
from elasticjob.agent.in_worker.weights import SavedContents, Weights
from elasticjob.protocol.opening import OWNERS_OF_OPEN
from elasticjob.protocol.records import Round

# The classes that run the training loop for a script, by module.
_LOOP_OWNERS = {
    "elasticjob.training.state": "State",
    "transformers.trainer": "Trainer",
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
}
_OTHER_LOOPS = ("elasticjob.training.session", "elasticjob.training.sync.", *_LOOP_OWNERS)
_MOST_EMPTY_STEPS = 2


class DidNotResume(BaseException):
    """The script has saved, and has started again from its first weights. `except Exception` does not catch this."""

    __module__ = "elasticjob"


class NoProcessGroup(BaseException):
    """The script trains on several nodes that are not connected. `except Exception` does not catch this."""

    __module__ = "elasticjob"


class Guard(checkpoint_calls.Listener):
    """Watches one process's optimizers, saves and loads. `stop` must raise its argument and make the process exit."""

    def __init__(
        self,
        order: Round,
        prefix: str,
        numbers: "memoryview[float]",
        stop: Callable[[BaseException], NoReturn],
        check_save: Callable[[Save], None],
    ) -> None:
        super().__init__(check_save)
        self._order, self._numbers, self._stop = order, numbers, stop
        self._error: BaseException | None = None
        self._reporter = saves.SaveReporter(order, prefix, numbers)
        # A subprocess that the script starts during training is not a restart.
        is_judged = order.mode == "Auto" and not numbers[shared.STEPS]
        self._needs_group = is_judged and len(order.members) > 1
        self._resumption = ResumeCheck(order) if is_judged and order.first_weights else None  # until it has resumed
        self._doubted_at: float | None = None  # the step at which a rank other than 0 was found to have loaded nothing
        self._unused: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # each with its no-op steps
        self._training: weakref.WeakSet[Any] = weakref.WeakSet()
        self._open = builtins.open

    def watch(self, after_import: AfterImport) -> None:
        register_optimizer_step_pre_hook(torch._disable_dynamo(lambda *call: self.before_step(*call)))
        super().watch(after_import)
        if self._resumption:
            self._watch_new_optimizers()
            self._watch_open()

    def before_step(self, optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if self._error:
            self._stop(self._error)
        try:
            if optimizer not in self._training:
                self._before_early_step(optimizer, has_closure=any(map(callable, (*arguments[1:], *keywords.values()))))
        except Exception:
            self._end_judging()
            with suppress(TypeError):  # it can't be hashed
                self._training.add(optimizer)

    @property
    def wants_loads(self) -> bool:
        return self._resumption is not None

    def after_load(self, contents: SavedContents | None) -> None:
        if self._resumption:
            self._resumption.note_load(contents)

    def before_save(self, save: Save) -> None:
        self._reporter.before_save()
        if self._resumption:
            self._judge_save(self._resumption, save)
        super().before_save(save)

    def after_save(self, save: Save) -> None:
        self._reporter.after_save(save)

    def _before_early_step(self, optimizer: Any, has_closure: bool) -> None:
        """Handles an optimizer's steps up to the first that changes its weights."""
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_captured or callers.is_making_room_for_a_checkpoint():
            return
        if callers.called_by(_OTHER_LOOPS):
            self._needs_group = self._reporter.keeps_first_weights = False
            self._end_judging()
        if self._needs_group:
            self._require_group()
        empty_steps = self._unused.pop(optimizer, 0)
        if empty_steps < _MOST_EMPTY_STEPS and not (has_closure or _can_change_weights(optimizer)):
            self._unused[optimizer] = empty_steps + 1  # the step may only initialize state to load a checkpoint into
            return
        self._training.add(optimizer)
        self._reporter.note_training(weights := Weights(optimizer))
        if self._resumption and self._doubted_at is None:
            start = self._resumption.of_optimizer(optimizer, weights)
            if start is Start.NOTHING_LOADED and os.environ.get("RANK", "0") != "0":
                self._doubted_at = self._numbers[shared.STEPS]
            else:
                self._act_on(start)

    def _require_group(self) -> None:
        self._needs_group = False
        has_rpc = getattr(sys.modules.get("torch.distributed.rpc.api"), "_is_current_rpc_agent_set", bool)()
        if not (self._numbers[shared.HAS_GROUP] or has_rpc or _has_another_loop()):
            self._fail(
                NoProcessGroup(
                    f"The script takes a step on {len(self._order.members)} nodes without a process group that joins "
                    "them, so each would train a model of its own. Call torch.distributed.init_process_group() and "
                    "wrap the model in DistributedDataParallel, or set maxNodes to 1."
                )
            )

    def _judge_save(self, resumption: ResumeCheck, save: Save) -> None:
        if self._error:
            self._stop(self._error)
        contents, is_overwriting = save.contents, save.path in self._order.saved_paths
        if self._doubted_at is not None:
            # No rank completes a second step without rank 0, so rank 0 has passed the resume check.
            if self._numbers[shared.STEPS] > self._doubted_at + 1:
                self._end_judging()
            elif is_overwriting or contents.has_optimizer or contents.has_modules:
                self._act_on(Start.NOTHING_LOADED)
        # A script may keep its first weights in a file of their own, and only then load its checkpoint.
        elif is_overwriting or contents.has_optimizer or saves.is_temporary(save.path):
            unused = {optimizer: Weights(optimizer) for optimizer in list(self._unused)}
            for optimizer, weights in unused.items():
                if self._resumption and (is_overwriting or weights.are_in(contents)):
                    self._act_on(resumption.of_optimizer(optimizer, weights))
            if is_overwriting and not unused:
                self._act_on(resumption.of_contents(contents))

    def _act_on(self, start: Start) -> None:
        if start is Start.RESUMED:
            self._end_judging()
        elif start is not Start.UNKNOWN:
            order = self._order
            change = "Check resumeArgs" if order.resume_args else "Load it, or put the flags that do so in resumeArgs"
            self._fail(
                DidNotResume(
                    "The script has saved a checkpoint, and has started again from its first weights. "
                    f"{change}. All nodes must be able to read {next(iter(order.saved_paths), 'it')}"
                )
            )

    def _fail(self, error: BaseException) -> NoReturn:
        """Raises the error now, and at each later step or save, as in a `finally` block."""
        self._error = error
        self._stop(error)

    def _end_judging(self) -> None:
        self._resumption = None
        for owner in OWNERS_OF_OPEN:
            if getattr(owner.open, "__wrapped__", None) is self._open:
                owner.open = self._open

    def _watch_new_optimizers(self) -> None:
        """Records each optimizer as it is created, because a script may save before its first step."""
        make = Optimizer.__init__

        @functools.wraps(make)
        def make_and_note(optimizer: Any, /, *arguments: Any, **keywords: Any) -> None:
            make(optimizer, *arguments, **keywords)
            with suppress(TypeError):
                self._unused[optimizer] = 0

        Optimizer.__init__ = make_and_note  # type: ignore[method-assign, assignment]

    def _watch_open(self) -> None:
        """Checks `open` calls that would overwrite a checkpoint, since those truncate it before `torch.save` runs."""

        @functools.wraps(self._open)
        def guarded_open(file: Any, mode: Any = "r", *arguments: Any, **keywords: Any) -> Any:
            with suppress(Exception):
                if self._resumption and "w" in mode and (path := checkpoint_calls.path_of(file)) in paths:
                    self._judge_save(self._resumption, Save(SavedContents(), path))
            return self._open(file, mode, *arguments, **keywords)

        paths = self._order.saved_paths
        for owner in OWNERS_OF_OPEN:
            owner.open = guarded_open


def _can_change_weights(optimizer: Any) -> bool:
    groups = (group for group in optimizer.param_groups if group.get("lr") is None or float(group["lr"]))
    gradients = (parameter.grad for group in groups for parameter in group["params"] if parameter.grad is not None)
    return any(gradient.is_sparse or getattr(gradient, "_local_tensor", gradient).any() for gradient in gradients)


def _has_another_loop() -> bool:
    """Whether the library or a framework is in use and will form the group later, so this step is only set-up."""
    if any(value is sys.modules["elasticjob"] for value in vars(sys.modules["__main__"]).values()):
        return True
    owners = tuple(getattr(sys.modules[name], kind) for name, kind in _LOOP_OWNERS.items() if name in sys.modules)
    return bool(owners) and any(issubclass(type(value), owners) for value in gc.get_objects())
