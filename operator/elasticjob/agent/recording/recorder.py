"""Writes a record of each optimizer step, and waits between steps when the rehearsal asks for that.

Like `in_worker.meter`, this is imported before torch, so each method is given the module that it watches.
"""

import functools
import json
import os
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from elasticjob.agent.recording import fingerprints, noise
from elasticjob.agent.recording.dropout import Dropout
from elasticjob.agent.recording.inputs import InputWatcher
from elasticjob.agent.recording.saves import SaveWatcher
from elasticjob.protocol import recording
from elasticjob.protocol.recording import Fingerprint, Inputs, SaveRecord, Setup, Slowdown, StepRecord

_POLL_SECONDS = 0.02


def start(folder: str, after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
    """Sets a worker up to record into that folder."""
    recorder = Recorder(Path(folder))
    after_import("torch.optim.optimizer", recorder.watch_optimizers)
    after_import("torch.nn.modules.module", recorder.inputs.watch_modules)
    after_import("torch.utils.data.dataloader", recorder.inputs.batches.watch_loaders)
    after_import("torch.optim.lr_scheduler", recorder.watch_schedulers)
    after_import("torch", recorder.dropout.turn_off)
    after_import("torch", recorder.saves.watch_torch)
    after_import("torch.distributed.checkpoint", recorder.saves.watch_distributed_checkpoints)
    after_import("safetensors.torch", recorder.saves.watch_safetensors)
    after_import("elasticjob.training.state", recorder.saves.watch_library)
    for package in ("lightning.pytorch", "pytorch_lightning") if recorder.setup.sets_num_nodes else ():
        after_import(f"{package}.trainer.trainer", recorder.set_num_nodes)


@dataclass
class _Optimizer:
    """The recorder's data on one optimizer in the current round, as of its last step."""

    name: str
    steps: int = 0
    stepped_at: float = 0
    inputs_seen: int = 0
    saves: int = 0
    weights_before: Fingerprint = field(default_factory=list)
    state_before: dict[str, Fingerprint] | None = None


class Recorder:
    """Records one process's steps and saves, in all its rounds."""

    def __init__(self, folder: Path) -> None:
        self.inputs, self.saves, self.dropout = InputWatcher(self._note_inputs), SaveWatcher(self._note_save), Dropout()
        self.setup = Setup(*json.loads((folder / recording.SETUP_FILE).read_text()))
        self._folder, self._round = folder, ""
        self._thread: threading.Thread | None = None  # that takes the steps
        self._inputs: list[tuple[Inputs, bool]] = []  # of this round, each with whether its module was training
        self._schedulers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # the oldest first
        self._names = Counter[str]()  # of this round's optimizers
        self._optimizers: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._steps_to_pace: int | None = None  # set between the end of a step and the start of the next

    def watch_optimizers(self, optimizers: Any) -> None:
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)

    def watch_schedulers(self, schedulers: Any) -> None:
        """Records each new scheduler.

        It hooks `__new__`, as some, such as ReduceLROnPlateau, skip the base `__init__`.
        """

        def make_and_note(kind: type, /, *_: Any, **__: Any) -> Any:
            scheduler: Any = object.__new__(kind)
            self._schedulers[scheduler] = None
            return scheduler

        schedulers.LRScheduler.__new__ = staticmethod(make_and_note)

    def set_num_nodes(self, lightning: Any) -> None:
        """Sets Lightning's `num_nodes` to the number of nodes, as a job would.

        Stock Lightning runs with no other value.
        """
        make = lightning.Trainer.__init__

        @functools.wraps(make)
        def make_for_all_nodes(trainer: Any, **options: Any) -> None:
            if self._thread is None or options.get("num_nodes", 1) > 1:  # a later Trainer may want one node
                options["num_nodes"] = int(os.environ["GROUP_WORLD_SIZE"])
            make(trainer, **options)

        lightning.Trainer.__init__ = make_for_all_nodes

    def _note_inputs(self, inputs: Inputs, is_training: bool) -> None:
        self._begin_step()
        self._inputs.append((inputs, is_training))

    def _begin_step(self) -> None:
        """Resets the counters in a new round, and waits for as long as the rehearsal asks.

        It waits before the forward pass, where a change of nodes interrupts no work. A script that calls no module
        waits at its optimizer step.
        """
        if self._round != (current := os.environ.get("MASTER_PORT", "")):
            self._round, self._inputs, self._steps_to_pace = current, [], None
            self._optimizers.clear()
            self._names.clear()
        steps, self._steps_to_pace, began_at = self._steps_to_pace, None, time.monotonic()
        while steps is not None:
            pace = Slowdown(*json.loads((self._folder / recording.PACE_FILE).read_text()))
            if steps < pace.free_steps or time.monotonic() - began_at >= pace.seconds:
                return
            time.sleep(_POLL_SECONDS)

    def _before_step(self, optimizer: Any, arguments: Any, keywords: Any) -> noise.Arguments | None:
        if not _is_the_scripts_step():
            return None
        self._begin_step()
        if optimizer not in self._optimizers:
            self._names[name := fingerprints.name_of(optimizer)] += 1
            self._optimizers[optimizer] = _Optimizer(f"{name}-{self._names[name]}", saves=self.saves.count)
        own = self._optimizers[optimizer]
        own.weights_before = fingerprints.of_weights(optimizer)
        own.state_before = None if own.steps else fingerprints.of_state(optimizer)
        return noise.add_to_step(own.steps, self._noise, arguments, keywords) if self.setup.adds_noise else None

    def _noise(self) -> float:
        return max(recording.LEAST_NOISE, self.inputs.epsilon)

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
            schedulers={
                type(scheduler).__name__: getattr(scheduler, "last_epoch", 0)
                for scheduler in self._schedulers
                if getattr(scheduler, "optimizer", None) is optimizer
            },
            inputs=_together(self._inputs[own.inputs_seen :]),
            tensors=fingerprints.layout_of(optimizer),
            weights_before=own.weights_before,
            weights=fingerprints.of_weights(optimizer),
            state_before=own.state_before,
            state=fingerprints.of_state(optimizer),
            generators=fingerprints.of_generators(),
            is_distributed=sys.modules["torch.distributed"].is_initialized(),
            has_saved=self.saves.count > own.saves,
            has_random_layers=self.inputs.has_seen_random_layers,
            has_batch_norm=self.inputs.has_seen_batch_norm,
            has_dropout=self.dropout.was_asked_for,
            epsilon=fingerprints.epsilon_of(optimizer),
            noise=self._noise(),
        )
        self._write(recording.STEPS_SUFFIX, record)
        own.stepped_at, self._thread = record.time, threading.current_thread()
        own.steps, own.inputs_seen, own.saves = own.steps + 1, len(self._inputs), self.saves.count
        first, *others = self._optimizers.values()
        if own is (others[-1] if others else first):
            self._steps_to_pace = first.steps
            self.inputs.batches.end_step()

    def _note_save(self, tensors: dict[str, Fingerprint]) -> None:
        """Records a save on rank 0. A background save is left out, since it may be of any earlier step."""
        first = next(iter(self._optimizers.values()), None)
        is_in_step = threading.current_thread() in (self._thread, threading.main_thread())
        if tensors and first and is_in_step and os.environ["RANK"] == "0":
            self._write(recording.SAVES_SUFFIX, SaveRecord(first.stepped_at, tensors))

    def _write(self, suffix: str, record: StepRecord | SaveRecord) -> None:
        with (self._folder / f"{os.getpid()}{suffix}").open("a") as file:
            file.write(f"{json.dumps(record)}\n")


def _is_the_scripts_step() -> bool:
    """Whether this optimizer step is a real training step.

    It is not if it is nested in another optimizer's step, initializes state for a checkpoint, or is replayed by a
    joining rank.
    """
    callers = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)]
    is_other = any(
        name == "_init_optim_state" or where.startswith("elasticjob.training.sync") for where, name in callers
    )
    return not is_other and callers.count(("torch.optim.optimizer", "wrapper")) <= 1


def _together(calls: list[tuple[Inputs, bool]]) -> Inputs:
    """Merges the inputs of a step's module calls.

    Calls in evaluation mode count only if there were no others, since a model may be trained in that mode.
    """
    batches = [inputs for inputs, is_training in calls if is_training] or [inputs for inputs, _ in calls]
    indices = dict.fromkeys(index for batch in batches for index in batch.indices or ())
    return Inputs(
        [digest for batch in batches for digest in batch.contents],
        list(indices) if all(batch.indices for batch in batches) else None,
        sum(batch.values for batch in batches),
    )
