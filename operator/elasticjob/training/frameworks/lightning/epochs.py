"""Runs Lightning's epochs as its `fit_loop.run` does, but from any commit, and with commits in between."""

import functools
from contextlib import ExitStack
from typing import Any

from elasticjob.training.frameworks import epoch_hooks, loading
from elasticjob.training.frameworks.checks import world
from elasticjob.training.frameworks.lightning import limits, monitors
from elasticjob.training.frameworks.lightning.checkpoints import LightningCheckpoints
from elasticjob.training.frameworks.lightning.loop import Loop
from elasticjob.training.frameworks.patches import Calls, do_nothing, is_a, replaced
from elasticjob.training.frameworks.restarts import Restarts
from elasticjob.training.frameworks.rounds import Rounds


class Epochs:
    """Drives Lightning's loops piece by piece, since its own resumption repeats data and skips pending work."""

    def __init__(
        self, trainer: Any, loop: Loop, rounds: Rounds | Restarts, checkpoints: LightningCheckpoints, calls: Calls
    ) -> None:
        self._calls = calls
        self._trainer, self._loop, self._rounds, self._checkpoints = trainer, loop, rounds, checkpoints
        self._fit, self._batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._epoch_seen: int | None = None  # the latest epoch whose start hooks have run in this process

    def train(self) -> None:
        """Trains in one round."""
        monitors.adopt_values(self._trainer, self._rounds.virtual.local[0])
        self._do_what_was_due()
        while self._loop.epoch_has_begun or not self._fit.done:
            if not self._loop.epoch_has_begun:
                epoch_hooks.run_as_every_rank(self._fit.on_advance_start, self._rounds.virtual, self._rounds.replica)
                self._batches.reset()
                self._loop.epoch_has_begun, self._epoch_seen = True, self._trainer.current_epoch
                self._rounds.commit_stage()
            self._run_batches()
            self._end_epoch()

    def _do_what_was_due(self) -> None:
        trainer, loop = self._trainer, self._loop
        is_amid_batches = loop.epoch_has_begun and self._batches.batch_idx >= 0 and not loop.epoch_is_ending
        trainer._logger_connector._first_loop_iter = False if is_amid_batches else None  # else it resets the results
        if loop.epoch_has_begun and not loop.epoch_is_ending and self._epoch_seen != trainer.current_epoch:
            self._rounds.repeat_alone(self._fit.on_advance_start)
            self._epoch_seen, sampler = trainer.current_epoch, trainer.train_dataloader.sampler
            if getattr(sampler, "epoch", None) == 0:  # the state is from a checkpoint that has no sampler's epoch
                sampler.set_epoch(trainer.current_epoch)
        with self._checkpoints.replacing_this_steps_files():
            if loop.batch_is_ending:
                self._end_batch(None, None, self._batches.batch_idx)
            if loop.epoch_has_begun and (loop.epoch_is_ending or self._batches.done):
                self._end_epoch()

    def _run_batches(self) -> None:
        trainer, batches, fetcher = self._trainer, self._batches, iter(self._fit._data_fetcher)
        fetcher.fetched = batches.batch_progress.current.ready
        checked_at = None
        while not batches.done:
            if checked_at != trainer.global_step:
                checked_at = trainer.global_step
                trainer.train_dataloader.before_step(trainer.accumulate_grad_batches)
            arguments: list[Any] = [None, None, batches.batch_idx + 1]
            with ExitStack() as later:
                # A checkpoint takes long and has collectives, so it comes after the commit.
                for callback in trainer.checkpoint_callbacks:
                    later.enter_context(replaced(callback, on_train_batch_end=functools.partial(_keep, arguments)))
                try:
                    batches.advance(fetcher)
                except StopIteration:  # a hook has ended the epoch
                    return
            self._loop.batch_is_ending = True
            if trainer.global_step > self._rounds.replica.step:
                self._calls.check()
                self._rounds.commit(may_stop=not batches.done)  # so that the ranks that trained the epoch end it
            self._end_batch(*arguments)

    def _end_batch(self, *arguments: Any) -> None:
        """Runs the checkpoint callbacks and the validation, if they are due."""
        trainer, batches = self._trainer, self._batches
        before = self._checkpoints.saves, batches.val_loop.batch_progress.total.ready
        with ExitStack() as as_in_their_hook:
            for count in (batches.batch_progress.total, batches.batch_progress.current):
                as_in_their_hook.enter_context(replaced(count, completed=count.completed - 1))
            for callback in trainer.checkpoint_callbacks:
                callback.on_train_batch_end(trainer, trainer.lightning_module, *arguments)
        with world.evaluating():
            batches.on_advance_end(self._fit._data_fetcher)
        self._check_monitors()
        self._loop.batch_is_ending = False
        has_worked = before != (self._checkpoints.saves, batches.val_loop.batch_progress.total.ready)
        if has_worked and not batches._should_accumulate():  # gradients are no part of the state
            self._rounds.commit_stage()

    def _check_monitors(self) -> None:
        if loading.full_size > 1:
            limits.check_monitors(self._trainer)

    def _end_epoch(self) -> None:
        """Ends the epoch, with a commit between the script's hooks and the callbacks that save or stop early."""
        trainer, loop, module = self._trainer, self._loop, self._trainer.lightning_module
        hooked = [*(c for c in trainer.callbacks if not is_a(c, "Checkpoint", "EarlyStopping")), module]

        def call(hook: Any, owner: Any, *arguments: Any) -> None:
            hook(*arguments)
            if owner is module:
                self._check_monitors()
                # A progress bar has had rank 0 reduce the epoch's metrics. The others must, before we commit.
                _ = trainer.callback_metrics
                loop.epoch_is_ending = True
                self._rounds.commit_stage()

        with ExitStack() as stack:
            for owner in hooked:
                hook = do_nothing if loop.epoch_is_ending else functools.partial(call, owner.on_train_epoch_end, owner)
                stack.enter_context(replaced(owner, on_train_epoch_end=hook))
            for count in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
                count.processed -= loop.epoch_is_ending  # which is about to be counted again
            self._fit.on_advance_end()
        loop.epoch_has_begun = loop.epoch_is_ending = False
        self._rounds.commit_stage()
        self._rounds.stop_if_due()


def _keep(arguments: list[Any], trainer: Any, module: Any, *rest: Any) -> None:
    arguments[:] = rest
