"""All that a Lightning Trainer keeps besides its module, optimizer and schedulers."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from elasticjob.training import callers
from elasticjob.training.frameworks.lightning import metrics
from elasticjob.training.frameworks.patches import is_a
from elasticjob.training.frameworks.script_state.state import ScriptState

_OF_THIS_PROCESS = ("_last_time_checked",)  # a reading of its clock
_PATHS = ("dirpath", "_last_checkpoint_saved")


def averages(trainer: Any) -> list[Any]:
    """Returns the averaged models of its callbacks, which are part of the state."""
    return [
        value for callback in trainer.callbacks for value in vars(callback).values() if is_a(value, "AveragedModel")
    ]


def script_state(trainer: Any, with_lightnings_callbacks: bool = True) -> ScriptState:
    """Starts tracking the state that the script keeps in its module, its callbacks and its data."""
    callbacks = [callback for callback in trainer.callbacks if not is_a(callback, "ProgressBar")]
    if not with_lightnings_callbacks:
        callbacks = [callback for callback in callbacks if not callers.is_framework(type(callback).__module__)]
    roots = [trainer.lightning_module, *callbacks, *filter(None, [trainer.datamodule])]
    loaders = getattr(trainer.fit_loop._combined_loader, "flattened", [])
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    in_the_state = [*trainer.optimizers, *schedulers, getattr(trainer.precision_plugin, "scaler", None)]
    settings = [getattr(owner, "hparams", None) for owner in (trainer.lightning_module, trainer.datamodule)]
    models = [trainer.lightning_module, *averages(trainer)]
    return ScriptState(roots, models, in_the_state, loaders, settings, _OF_THIS_PROCESS)


class Loop:
    """The part of the state that says what Lightning has done, and what it is to do next."""

    def __init__(self, trainer: Any, loader: Any, script: ScriptState) -> None:
        self._trainer, self._loader, self.script = trainer, loader, script
        self.epoch_has_begun = False
        self.batch_is_ending = False  # its checkpoints and its validation are still to come
        self.epoch_is_ending = False  # the script's hooks have seen its end, and checkpoints are still to come
        self.written: dict[str, tuple[int, str]] = {}  # the step and the round of each best and each last checkpoint
        epochs = self._epochs = trainer.fit_loop.epoch_loop
        progresses = (epochs.batch_progress, epochs.scheduler_progress, epochs.automatic_optimization.optim_progress)
        every = (trainer.fit_loop.epoch_progress, *progresses, epochs.val_loop.batch_progress)
        self._counters = [counter for progress in every for counter in _counters(progress)]
        self._metrics = metrics.of(trainer)
        self._stateful = dict(list(script.roots.items())[1:])

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "step": trainer.global_step,
            "flags": (self.epoch_has_begun, self.batch_is_ending, self.epoch_is_ending, trainer.should_stop),
            "counters": " ".join(str(int(getattr(owner, name))) for owner, name in self._counters),
            "batches_that_stepped": self._epochs._batches_that_stepped,
            "accumulation": trainer.accumulate_grad_batches,
            "seed": self._loader.seed,
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "extremes": metrics.read_extremes(self._metrics),
            "numbers": self.script.attributes.changes(),
            "switches": self.script.switches.read(),
            "written": dict(self.written),
            "paths": {
                key: {name: getattr(callback, name) for name in _PATHS}
                for key, callback in self._stateful.items()
                if is_a(callback, "ModelCheckpoint")
            },
            "callbacks": {key: saved for key, owner in self._stateful.items() if (saved := owner.state_dict())},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        self.epoch_has_begun, self.batch_is_ending, self.epoch_is_ending, trainer.should_stop = saved["flags"]
        for (owner, name), text in zip(self._counters, saved["counters"].split(), strict=True):
            setattr(owner, name, type(getattr(owner, name))(int(text)))
        self._epochs._batches_that_stepped = saved["batches_that_stepped"]
        trainer.accumulate_grad_batches, self._loader.seed = saved["accumulation"], saved["seed"]
        trainer._logger_connector._callback_metrics = dict(saved["metrics"])
        self.written = dict(saved.get("written", {}))  # release 0.1 has not stored it
        metrics.restore_extremes(self._metrics, saved.get("extremes", {}))  # nor these
        self.script.switches.restore(saved["switches"])
        self.script.attributes.restore(saved["numbers"])
        if "carried" in saved:  # only in a checkpoint
            self.script.carried.load_state_dict(saved["carried"])
        for key, owner in self._stateful.items():
            vars(owner).update(saved["paths"].get(key, {}))
            if key in saved["callbacks"]:
                owner.load_state_dict(saved["callbacks"][key])
            if is_a(owner, "Timer"):  # it now has the time so far as an offset
                owner._start_time["train"] = time.monotonic()

    def take_place(self, saved: dict[str, Any]) -> None:
        """Takes only the loop's position from another job's checkpoint.

        The rest stays as Lightning and the script set it.
        """
        place = {name: saved[name] for name in ("counters", "batches_that_stepped", "seed", "metrics")}
        self.load_state_dict(self.state_dict() | place | {"flags": (*saved["flags"][:-1], False)})

    def infer_place(self) -> None:
        """Resumes after the last processed batch of a checkpoint that was written without elasticjob."""
        epoch, batch = self._trainer.fit_loop.epoch_progress, self._epochs.batch_progress
        for counts in (batch.total, batch.current):
            counts.ready = counts.started = counts.completed = counts.processed
        self._epochs._batches_that_stepped = self._trainer.global_step
        for counts in (epoch.total, epoch.current):
            counts.ready, counts.completed = counts.started, counts.processed
        self.epoch_has_begun = epoch.current.started > epoch.current.processed


def _counters(progress: Any) -> Iterator[tuple[Any, str]]:
    """Yields the owner and name of each progress counter. The trackers' `state_dict` is too slow for every step."""
    for field in dataclasses.fields(progress):
        if dataclasses.is_dataclass(inner := getattr(progress, field.name)):
            yield from _counters(inner)
        else:
            yield progress, field.name
