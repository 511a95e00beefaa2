"""Runs Lightning's training step once for each of this process's virtual ranks."""

import copy
from collections import OrderedDict
from typing import Any

from elasticjob.training import callers
from elasticjob.training.frameworks.checks import world
from elasticjob.training.frameworks.lightning import limits
from elasticjob.training.frameworks.lightning.loaders import FirstBatches
from elasticjob.training.frameworks.patches import do_nothing, package_of, replaced
from elasticjob.training.frameworks.restarts import Restarts
from elasticjob.training.frameworks.rounds import Rounds
from elasticjob.training.frameworks.virtual.passes import Pass

_TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Steps:
    """Replaces Lightning's `_make_closure`. A closure runs the forward and backward pass of one batch."""

    def __init__(self, trainer: Any, loader: FirstBatches, rounds: Rounds | Restarts, package: str) -> None:
        self._trainer, self._loader, self._rounds, self._package = trainer, loader, rounds, package
        transfers = (
            getattr(owner, name, None)
            for owner in (trainer.lightning_module, trainer.datamodule)
            for name in _TRANSFERS
        )
        has_own = any(hook and not callers.is_framework(hook.__module__) for hook in transfers)
        self._hooks_read_batches = has_own or limits.reads_batches(trainer, "on_train_batch_start")
        self._make_closure = trainer.fit_loop.epoch_loop.automatic_optimization._make_closure

    def make_closure(self, arguments: OrderedDict[str, Any], optimizer: Any, batch_index: int) -> Any:
        closure, passes, checks = (
            self._make_closure(arguments, optimizer, batch_index),
            self._rounds.passes,
            self._rounds.checks,
        )
        trainer, first_pass = self._trainer, closure.closure
        batches = [copy.copy(arguments["batch"])]  # the script may take keys out

        def further_pass(batch: Any) -> None:
            further = self._make_closure(OrderedDict(arguments, batch=batch), optimizer, batch_index)
            further._zero_grad_fn = None
            further.closure()

        def one_pass(batch: Any, virtual: Pass | None = None) -> None:
            if results:
                batches.append(batch)
            with checks.one_pass(virtual):
                further_pass(copy.copy(batch)) if results else results.append(first_pass())

        def repeat(place: int) -> None:
            with replaced(trainer.lightning_module, log=do_nothing):
                further_pass(copy.copy(batches[place]))

        def all_passes() -> Any:
            results.clear()
            del batches[1:]
            ends_step = not trainer.fit_loop.epoch_loop._should_accumulate()
            with replaced(trainer.precision_plugin, post_backward=do_nothing):  # its hooks expect reduced gradients
                if passes:
                    virtual, own = self._rounds.virtual, self._loader.latest[batch_index]
                    virtual.note_training_draws(*virtual.accept_draws())  # in the batch's hooks
                    passes.make(own, one_pass, lambda batch: self._ready(batch, batch_index))
                else:
                    one_pass(None)
                checks.after_passes(repeat, ends_step)
            if ends_step:
                if passes:
                    passes.end_step()
                self._rounds.statistics.gather()
            if results[0].loss is not None:
                trainer.precision_plugin.post_backward(results[0].loss, trainer.lightning_module)
            return results[0]

        results: list[Any] = []
        closure.closure = all_passes
        return closure

    def _ready(self, batch: Any, index: int) -> Any:
        """Moves another virtual rank's batch to the device and runs the script's hooks on it, as for the first."""
        trainer, module = self._trainer, self._trainer.lightning_module
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), dataloader_idx=0)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        locally = world.without_collectives()  # other ranks may have fewer passes
        with (
            replaced(module, _current_fx_name="on_train_batch_start"),
            locally,
            self._rounds.checks.before_another_pass(self._hooks_read_batches),
        ):
            for callback in trainer.callbacks:
                if package_of(callback.on_train_batch_start) != self._package:
                    callback.on_train_batch_start(trainer, module, batch, index)
            module.on_train_batch_start(batch, index)
        return batch
