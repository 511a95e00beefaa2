"""Lets a held job that resumes make its loaders as it made them before.

`train_dataloader()` and `val_dataloader()` may draw, count or ask for the epoch. A reload of the training's loaders may
depend on anything, even on the weights, so it is never repeated: the job resumes only from before one.
"""

import copy
import pickle
from collections.abc import Callable
from typing import Any

import torch

from elasticjob.training.frameworks.patches import replaced_in_class
from elasticjob.training.model_state import generators
from elasticjob.training.model_state.replica import Tree


class SetUps:
    """Records and repeats the training's first `setup_data`, and the validation's latest."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit, self._validation = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        self._first: Tree = {}
        self._latest_validation: Tree = {}
        self._before_loading: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def export(self) -> Tree:
        return {
            "first_set_up": self._first,
            "validation_set_up": self._latest_validation,
            "reloaded_at": self._fit._last_train_dl_reload_epoch,
            "validation_reloaded_at": self._validation._last_val_dl_reload_epoch,
        }

    def resume_from(self, record: Tree) -> None:
        """Takes what `export` has returned. Call it before the script's hooks load their state."""
        self._first, self._latest_validation = record["first_set_up"], record["validation_set_up"]
        self._validation._last_val_dl_reload_epoch = record["validation_reloaded_at"]
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]
        self._before_loading = [(vars(owner), dict(vars(owner))) for owner in owners]

    def for_training(self, setup_data: Callable[[], None]) -> None:
        """Makes the first loaders. If the job resumes, the state that the script has loaded stays as it is."""
        data = self._trainer.datamodule
        state = copy.deepcopy(data.state_dict()) if data else None
        if not self._first:
            self._first = {"counters": self._counters()}
            if state:
                self._first["state"] = torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)
            setup_data()
            return
        loaded = [(now, {n: v for n, v in now.items() if v is not old.get(n)}) for now, old in self._before_loading]
        if "state" in self._first:
            data.load_state_dict(pickle.loads(self._first["state"].numpy().tobytes()))
        with replaced_in_class(type(self._trainer), **self._first["counters"]):
            setup_data()
        for space, values in loaded:
            space.update(values)
        if "state" in self._first:
            data.load_state_dict(state)

    def for_validation(self, setup_data: Callable[[], None]) -> None:
        """Makes the validation's loaders if they are due, or repeats their making if only this process lacks them."""
        is_missing, latest = self._validation._combined_loader is None, self._latest_validation
        if is_missing and latest and not self._validation._should_reload_val_dl:
            with generators.kept(), replaced_in_class(type(self._trainer), **latest["counters"]):
                generators.write(latest["generators"])
                setup_data()
            return
        if (is_missing and not latest) or (not is_missing and self._validation._should_reload_val_dl):
            self._latest_validation = {"counters": self._counters(), "generators": generators.read_all()}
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

    def _counters(self) -> Tree:
        return {"current_epoch": self._trainer.current_epoch, "global_step": self._trainer.global_step}
