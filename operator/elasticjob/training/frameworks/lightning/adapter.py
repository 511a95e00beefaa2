"""Lets Lightning set a training up and tear it down, and in between runs its epochs in each round."""

import functools
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.utils.data import DistributedSampler

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import batches, loading, rounds
from elasticjob.training.frameworks.lightning import limits, results
from elasticjob.training.frameworks.lightning.checkpoints import LightningCheckpoints
from elasticjob.training.frameworks.lightning.loop import Loop
from elasticjob.training.frameworks.lightning.steps import FirstBatches, Steps
from elasticjob.training.frameworks.patches import do_nothing, is_a, replaced
from elasticjob.training.groups import messages, wrappers

log = logging.getLogger(__name__)


def adapt(module: Any) -> None:
    """Wraps the methods of that module's `Trainer`."""
    kind, package = module.Trainer, module.__name__.partition(".")[0]
    make, fit = kind.__init__, kind.fit

    @functools.wraps(make)
    def make_for_the_job(trainer: Any, **options: Any) -> None:
        """The job decides how many nodes there are. After training, a script may want one process alone."""
        written, nodes = options.get("num_nodes", 1), int(os.environ["GROUP_WORLD_SIZE"])
        if loading.is_loading() and written not in (1, nodes):
            log.warning("The script has num_nodes=%d, but the run is that of the job's %d nodes.", written, nodes)
        if loading.is_loading() or written > 1:
            options["num_nodes"] = nodes
            if nodes == 1 and options.get("strategy", "auto") == "auto":
                options["strategy"] = "ddp"  # as it would be for more
        make(trainer, **options)

    @functools.wraps(fit)
    def fit_in_place(trainer: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        full_size = rounds.begin_training()
        limits.check(trainer, model, package)
        with _Training(trainer, full_size, package).installed():
            fit(trainer, model, *arguments, **keywords)

    kind.__init__, kind.fit = make_for_the_job, fit_in_place
    for name in ("validate", "test", "predict"):
        setattr(kind, name, _at_true_size(getattr(kind, name)))


def _at_true_size(method: Any) -> Any:
    @functools.wraps(method)
    def call(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        if loading.is_loading() and not dist.is_initialized():
            dist.init_process_group(timeout=getattr(trainer.strategy, "_timeout", None))
        with loading.at_true_size(lambda: _adopt_ranks(trainer.strategy)):
            return method(trainer, *arguments, **keywords)

    return call


def _adopt_ranks(strategy: Any) -> None:
    """Lightning reads its rank and size from the environment, but keeps its number of nodes."""
    strategy.num_nodes = strategy.launcher.num_nodes = int(os.environ["GROUP_WORLD_SIZE"])
    strategy.set_world_ranks()


class _Training:
    """One call of `Trainer.fit()`."""

    def __init__(self, trainer: Any, full_size: int, package: str) -> None:
        self._trainer, self._full_size, self._package = trainer, full_size, package
        self._fit, self._epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
        # Before the set-up, which gives a callback that has no folder one with a new number at each start.
        chosen = (getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks)
        self._output = str(next(filter(None, chosen), trainer.default_root_dir))
        self._ddp = wrappers.Renewable()
        self._resumed: dict[str, Any] = {}  # the checkpoint that the script has asked for
        self._epoch_seen: int | None = None  # the latest whose beginning this process's hooks have seen
        self._setting_up = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        connector, resume_end = self._trainer._checkpoint_connector, self._trainer._checkpoint_connector.resume_end

        def keep_and_end() -> None:
            self._resumed = connector._loaded_checkpoint
            resume_end()

        with (
            self._setting_up,
            replaced(self._fit, run=self._run),
            replaced(connector, resume_end=keep_and_end),
            replaced(self._trainer._signal_connector, register_signal_handlers=do_nothing),  # the agent stops it
        ):
            self._setting_up.enter_context(loading.exchanging())
            self._setting_up.enter_context(self._ddp.recording())
            yield

    def _run(self) -> None:
        """Takes the place of `fit_loop.run`."""
        trainer, fit = self._trainer, self._fit
        self._set_up()
        steps = Steps(trainer, self._loader, self._rounds, self._package)
        try:
            with (
                replaced(self._epochs.automatic_optimization, _make_closure=steps.make_closure),
                replaced(trainer.strategy, save_checkpoint=self._checkpoints.save_together),
            ):
                self._rounds.run(self._adopt_world, self._loop.numbers, self._train)
        except BaseException:
            trainer.strategy.model = trainer.lightning_module  # the teardown would ask a DDP that has no group
            raise
        fit.on_run_end()

    def _set_up(self) -> None:
        trainer, fit = self._trainer, self._fit
        limits.check_callbacks(trainer, self._package)
        fit.setup_data()
        loaders = fit._combined_loader.flattened if fit._combined_loader is not None else []
        if len(loaders) != 1:
            raise UnsupportedScript(f"The script trains on {len(loaders)} DataLoaders", "Use one")
        loader = self._loader = FirstBatches(loaders[0], self._full_size, self._position)
        fit._combined_loader.flattened, loaders[0]._iterator = [loader], None  # which ends its persistent workers
        iter(fit._data_fetcher)
        fit.on_run_start()
        for inner in (fit, self._epochs, self._epochs.val_loop):
            inner.on_iteration_done()  # Lightning's own way of resuming is not used
        self._setting_up.close()

        self._forward = vars(trainer.lightning_module).get("forward")
        self._loop = Loop(trainer, loader)
        self._checkpoints = LightningCheckpoints(trainer, self._loop, self._output, loader.settings)
        if self._resumed:
            self._checkpoints.resume_as_the_script_asks(self._resumed, Path(trainer.ckpt_path))
            self._resumed = {}
        self._rounds = rounds.Rounds(self._package, self._parts(), self._ddp, self._checkpoints, loader.settings)
        replica = self._rounds.replica
        replica.step, total = trainer.global_step, trainer.estimated_stepping_batches
        replica.total = int(total) if 0 <= total < sys.maxsize else None
        self._checkpoints.committed_loop = lambda: replica.committed("loop")

    def _parts(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "model": trainer.lightning_module,
            "optimizers": list(trainer.optimizers),
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            "precision": trainer.precision_plugin,
            "averages": [v for c in trainer.callbacks for v in vars(c).values() if is_a(v, "AveragedModel")],
            "loop": self._loop,
        }

    def _position(self) -> tuple[int, int]:
        return self._trainer.current_epoch, self._epochs.batch_progress.current.ready

    def _adopt_world(self) -> None:
        """Takes on the round's ranks, and clears up after whatever was broken off."""
        trainer, module, validation = self._trainer, self._trainer.lightning_module, self._epochs.val_loop
        _adopt_ranks(trainer.strategy)
        trainer.training, trainer._logger_connector._first_loop_iter, module._current_fx_name = True, None, None
        vars(module).pop("forward", None)  # Lightning replaces it for the length of a call
        vars(module).update({"forward": self._forward} if self._forward else {})
        validation._results.reset()
        for loader in validation._combined_loader.flattened if validation._combined_loader is not None else ():
            if isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler):  # it may be the script's
                batches.reshard(sampler, dist.get_rank(), dist.get_world_size())
        validation._combined_loader = None
        replica = self._rounds.replica
        places = messages.gather([replica.round or 0, replica.step, replica.stage])
        results.share(trainer, source=places.index(max(places)))

    def _train(self) -> None:
        """Trains in one round, as `fit_loop.run` does. First it does what was due at the last commit."""
        trainer, fit, loop = self._trainer, self._fit, self._loop
        for timer in (callback for callback in trainer.callbacks if is_a(callback, "Timer")):
            timer._start_time[trainer.state.stage] = time.monotonic()  # the time so far is in its state
        if loop.epoch_has_begun:
            self._catch_up_on_epoch()
        with ExitStack() as overwriting:
            # What was due may have been saved before the round broke, and must not get a second file.
            for callback in trainer.checkpoint_callbacks:
                overwriting.enter_context(replaced(callback, _enable_version_counter=False))
            if loop.batch_is_ending:
                self._end_batch(None, None, self._epochs.batch_idx)
            if loop.epoch_has_begun and self._epochs.done:
                self._end_epoch()
        while loop.epoch_has_begun or not fit.done:
            if not loop.epoch_has_begun:
                fit.on_advance_start()
                self._epochs.reset()
                loop.epoch_has_begun, self._epoch_seen = True, trainer.current_epoch
                self._rounds.commit_stage()
            self._run_batches()
            self._end_epoch()

    def _catch_up_on_epoch(self) -> None:
        """Each process's hooks see an epoch begin once. What they change then counts once for the job."""
        if self._epoch_seen != self._trainer.current_epoch:
            before = self._loop.state_dict()
            self._fit.on_advance_start()
            self._loop.load_state_dict(before)
            self._epoch_seen = self._trainer.current_epoch

    def _run_batches(self) -> None:
        fetcher, epochs = iter(self._fit._data_fetcher), self._epochs
        fetcher.fetched = epochs.batch_progress.current.ready
        while not epochs.done:
            arguments: list[Any] = [None, None, epochs.batch_idx + 1]
            with ExitStack() as later:
                # A checkpoint takes long and has collectives, so it comes after the commit.
                for callback in self._trainer.checkpoint_callbacks:
                    later.enter_context(replaced(callback, on_train_batch_end=functools.partial(_keep, arguments)))
                try:
                    epochs.advance(fetcher)
                except StopIteration:  # a hook has ended the epoch
                    return
            self._loop.batch_is_ending = True
            if self._trainer.global_step > self._rounds.replica.step:
                self._rounds.commit()
            self._end_batch(*arguments)

    def _end_batch(self, *arguments: Any) -> None:
        """Saves and validates, if that is due."""
        trainer, epochs, fetcher = self._trainer, self._epochs, self._fit._data_fetcher
        before = self._checkpoints.saves, epochs.val_loop.batch_progress.total.ready
        counts = epochs.batch_progress.total, epochs.batch_progress.current
        with ExitStack() as as_in_its_hook:
            for count in counts:
                as_in_its_hook.enter_context(replaced(count, completed=count.completed - 1))
            for callback in trainer.checkpoint_callbacks:
                callback.on_train_batch_end(trainer, trainer.lightning_module, *arguments)
        epochs.on_advance_end(fetcher)
        self._loop.batch_is_ending = False
        has_worked = before != (self._checkpoints.saves, epochs.val_loop.batch_progress.total.ready)
        if has_worked and not epochs._should_accumulate():  # gradients are no part of the state
            self._rounds.commit_stage()

    def _end_epoch(self) -> None:
        self._fit.on_advance_end()
        self._loop.epoch_has_begun = False
        self._rounds.commit_stage()


def _keep(arguments: list[Any], trainer: Any, module: nn.Module, *rest: Any) -> None:
    arguments[:] = rest
