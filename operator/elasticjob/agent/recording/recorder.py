"""Writes a record of each optimizer step, and waits when the rehearsal asks for that.

Like the meter, this is loaded before torch, so each method is given the module that it watches.
"""

import functools
import json
import os
import sys
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from elasticjob.agent.recording import fingerprints
from elasticjob.agent.recording.inputs import InputWatcher
from elasticjob.protocol.recording import PACE_FILE, STEPS_SUFFIX, Fingerprint, Inputs, Pace, StepRecord

_POLL_SECONDS = 0.02


def start(folder: str, after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
    """Sets a worker up to record into that folder."""
    recorder = Recorder(Path(folder))
    after_import("torch.optim.optimizer", recorder.watch_optimizers)
    after_import("torch.nn.modules.module", recorder.inputs.watch_modules)
    after_import("torch.utils.data.dataloader", recorder.inputs.batches.watch_loaders)
    after_import("torch.optim.lr_scheduler", recorder.watch_schedulers)
    after_import("torch", functools.partial(recorder.watch_saving, "save"))
    after_import("safetensors.torch", functools.partial(recorder.watch_saving, "save_file"))


@dataclass
class _Optimizer:
    """What is known of one optimizer in the present round. Places and counts are as of its last step."""

    name: str
    steps: int = 0
    inputs_seen: int = 0
    saves: int = 0
    weights_before: Fingerprint = field(default_factory=list)
    state_before: dict[str, Fingerprint] | None = None


class Recorder:
    """Follows one process through all its rounds."""

    def __init__(self, folder: Path) -> None:
        self.inputs = InputWatcher(self._note_inputs)
        self._folder, self._round, self._saves = folder, "", 0
        self._inputs: list[tuple[Inputs, bool]] = []  # of this round, each with whether its module was training
        self._schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._names = Counter[str]()  # of this round's optimizers
        self._optimizers: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._steps_to_pace: int | None = None  # set between the end of a step and the start of the next

    def watch_optimizers(self, optimizers: Any) -> None:
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)

    def watch_schedulers(self, schedulers: Any) -> None:
        make = schedulers.LRScheduler.__init__

        @functools.wraps(make)
        def make_and_note(scheduler: Any, /, *arguments: Any, **keywords: Any) -> None:
            make(scheduler, *arguments, **keywords)
            self._schedulers.add(scheduler)

        schedulers.LRScheduler.__init__ = make_and_note

    def watch_saving(self, name: str, module: Any) -> None:
        save = getattr(module, name)

        @functools.wraps(save)
        def counted_save(*arguments: Any, **keywords: Any) -> Any:
            self._saves += keywords.get("_use_new_zipfile_serialization", True)  # else a tensor is being pickled
            return save(*arguments, **keywords)

        setattr(module, name, counted_save)

    def _note_inputs(self, inputs: Inputs, is_training: bool) -> None:
        self._begin_step()
        self._inputs.append((inputs, is_training))

    def _begin_step(self) -> None:
        """Waits here, where a change of nodes finds no work half done. A script without modules waits at its step."""
        if self._round != (current := os.environ.get("MASTER_PORT", "")):
            self._round, self._inputs, self._steps_to_pace = current, [], None
            self._optimizers.clear()
            self._names.clear()
        steps, self._steps_to_pace, began_at = self._steps_to_pace, None, time.monotonic()
        while steps is not None:
            pace = Pace(*json.loads((self._folder / PACE_FILE).read_text()))
            if steps < pace.free_steps or time.monotonic() - began_at >= pace.seconds:
                return
            time.sleep(_POLL_SECONDS)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not _is_the_scripts_step():
            return
        self._begin_step()
        if optimizer not in self._optimizers:
            self._names[name := fingerprints.name_of(optimizer)] += 1
            self._optimizers[optimizer] = _Optimizer(f"{name}-{self._names[name]}", saves=self._saves)
        own = self._optimizers[optimizer]
        own.weights_before = fingerprints.of_weights(optimizer)
        own.state_before = None if own.steps else fingerprints.of_state(optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if not _is_the_scripts_step():
            return
        own = self._optimizers[optimizer]
        record = StepRecord(
            time=time.time(),
            round=self._round,
            rank=int(os.environ["RANK"]),
            ranks=int(os.environ["WORLD_SIZE"]),
            optimizer=own.name,
            number=own.steps + 1,
            rates=[float(group.get("lr") or 0) for group in optimizer.param_groups],
            schedulers={type(s).__name__: s.last_epoch for s in self._schedulers if s.optimizer is optimizer},
            inputs=_together(self._inputs[own.inputs_seen :]),
            weights_before=own.weights_before,
            weights=fingerprints.of_weights(optimizer),
            state_before=own.state_before,
            state=fingerprints.of_state(optimizer),
            generators=fingerprints.of_generators(),
            is_distributed=sys.modules["torch.distributed"].is_initialized(),
            has_saved=self._saves > own.saves,
            has_random_layers=self.inputs.has_seen_random_layers,
            has_batch_norm=self.inputs.has_seen_batch_norm,
        )
        with (self._folder / f"{os.getpid()}{STEPS_SUFFIX}").open("a") as file:
            file.write(f"{json.dumps(record)}\n")
        own.steps, own.inputs_seen, own.saves = own.steps + 1, len(self._inputs), self._saves
        first, *others = self._optimizers.values()
        if own is (others[-1] if others else first):
            self._steps_to_pace = first.steps
            self.inputs.batches.end_step()


def _is_the_scripts_step() -> bool:
    """Not a step within another optimizer's, an empty one that makes room for a checkpoint, or a newcomer's replay."""
    callers = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)]
    is_other = any(
        name == "_init_optim_state" or where.startswith("elasticjob.training.sync") for where, name in callers
    )
    return not is_other and callers.count(("torch.optim.optimizer", "wrapper")) <= 1


def _together(calls: list[tuple[Inputs, bool]]) -> Inputs:
    """A step's inputs. A model in evaluation mode counts only if no other was called, as it may still be trained."""
    batches = [inputs for inputs, is_training in calls if is_training] or [inputs for inputs, _ in calls]
    indices = dict.fromkeys(index for batch in batches for index in batch.indices or ())
    return Inputs(
        [digest for batch in batches for digest in batch.contents],
        list(indices) if all(batch.indices for batch in batches) else None,
        sum(batch.values for batch in batches),
    )
