"""Lets a held job that resumes make its loaders as it made them before.

`train_dataloader()` and `val_dataloader()` may draw, count or ask for the epoch. A reload of the training's loaders may
depend on anything, even on the weights, so it is never repeated: the job resumes only from before one.
"""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from elasticjob.training import callers
from elasticjob.training.frameworks.patches import replaced, replaced_in_class
from elasticjob.training.frameworks.script_state import owners
from elasticjob.training.model_state import generators
from elasticjob.training.model_state.replica import Tree


class SetUps:
    """Records and repeats the training's first `setup_data`, and the validation's latest."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit, self._validation = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        self._first: Tree = {}
        self._latest_validation: Tree = {}

    def export(self) -> Tree:
        return {
            "first_set_up": self._first,
            "validation_set_up": self._latest_validation,
            "reloaded_at": self._fit._last_train_dl_reload_epoch,
            "validation_reloaded_at": self._validation._last_val_dl_reload_epoch,
        }

    def resume_from(self, record: Tree) -> None:
        """Takes what `export` has returned."""
        self._first, self._latest_validation = record["first_set_up"], record["validation_set_up"]
        self._validation._last_val_dl_reload_epoch = record["validation_reloaded_at"]

    def for_training(self, setup_data: Callable[[], None]) -> None:
        """Makes the first loaders."""
        if self._first:
            self._repeat(self._first, setup_data)
        else:
            self._first = self._read()
            setup_data()

    def for_validation(self, setup_data: Callable[[], None]) -> None:
        """Makes the validation's loaders if they are due, or repeats their making if only this process lacks them."""
        is_missing, is_due = self._validation._combined_loader is None, self._validation._should_reload_val_dl
        if is_missing and self._latest_validation and not is_due:
            with generators.kept():
                self._repeat(self._latest_validation, setup_data)
            return
        is_early = is_missing and self._latest_validation  # a resumed job makes them for its progress bar
        if (is_missing or is_due) and not is_early:
            self._latest_validation = self._read()
        setup_data()

    def restore_epochs(self, record: Tree) -> None:
        """Restores the epochs of the last reloads, once the first loaders are made."""
        self._fit._last_train_dl_reload_epoch = record["reloaded_at"]
        self._validation._last_val_dl_reload_epoch = record["validation_reloaded_at"]

    def has_more_to_read(self, epoch_has_begun: bool) -> bool:
        """Whether the current training loaders give more batches before they are replaced."""
        return epoch_has_begun or not self._fit._should_reload_train_dl

    def is_within_a_reload(self, epoch_has_begun: bool) -> bool:
        """Whether the next batch comes from loaders that a reload has made."""
        has_reloaded = self._fit._last_train_dl_reload_epoch > self._first["counters"]["current_epoch"]
        return bool(
            self._trainer.reload_dataloaders_every_n_epochs and has_reloaded and self.has_more_to_read(epoch_has_begun)
        )

    def _read(self) -> Tree:
        """Returns what a loader may be made from: counters, RNG states, numbers and the DataModule's state."""
        trainer = self._trainer
        state = trainer.datamodule.state_dict() if trainer.datamodule else None
        return {
            "counters": {"current_epoch": trainer.current_epoch, "global_step": trainer.global_step},
            "generators": generators.read_all(),
            "numbers": {key: _numbers_of(owner) for key, owner in self._owners().items()},
            "state": torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8) if state else None,
        }

    def _repeat(self, saved: Tree, setup_data: Callable[[], None]) -> None:
        """Calls `setup_data` with what `_read` has returned. The state that the script has loaded stays as it is."""
        data, now = self._trainer.datamodule, self._read()
        with ExitStack() as undo:
            for key, owner in self._owners().items():
                old, own = saved["numbers"].get(key, {}), now["numbers"][key]
                undo.enter_context(replaced(owner, **{n: old[n] for n in own if old.get(n, own[n]) != own[n]}))
            if saved["state"] is not None and now["state"] is not None:
                undo.callback(data.load_state_dict, pickle.loads(now["state"].numpy().tobytes()))
                data.load_state_dict(pickle.loads(saved["state"].numpy().tobytes()))
            undo.enter_context(replaced_in_class(type(self._trainer), **saved["counters"]))
            generators.write(saved["generators"])
            setup_data()

    def _owners(self) -> dict[str, Any]:
        trainer = self._trainer
        return owners.by_class([trainer.lightning_module, *trainer.callbacks, *filter(None, [trainer.datamodule])])


def _numbers_of(owner: Any) -> dict[str, Any]:
    """Returns the numbers that the script has given an object or its class."""
    kind: type = type(owner)
    kinds = [base for base in reversed(kind.__mro__) if not callers.is_framework(base.__module__)]
    found = {name: value for space in (*map(vars, kinds), vars(owner)) for name, value in space.items()}
    own = found.keys() - owners.framework_names(kind)
    return {name: found[name] for name in own if type(found[name]) in (bool, int, float)}
