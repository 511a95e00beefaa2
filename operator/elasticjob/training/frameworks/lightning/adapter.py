"""Lets Lightning set up and tear down a training, and runs the rounds in between."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch.distributed as dist

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import loading, rounds, trackers
from elasticjob.training.frameworks.lightning import cli, evaluation, limits, loaders, loggers, monitors, nodes, results
from elasticjob.training.frameworks.lightning.checkpoints import LightningCheckpoints, output_of, training_of
from elasticjob.training.frameworks.lightning.epochs import Epochs
from elasticjob.training.frameworks.lightning.loop import Loop, averages, script_state
from elasticjob.training.frameworks.lightning.sanity import SanityCheck
from elasticjob.training.frameworks.lightning.steps import Steps
from elasticjob.training.frameworks.patches import Calls, do_nothing, is_a, replaced
from elasticjob.training.frameworks.rank_zero import RankZero
from elasticjob.training.frameworks.restarts import Restarts
from elasticjob.training.frameworks.virtual import identity, passes, turns
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.groups import messages, wrappers
from elasticjob.training.settings.values import Settings


def adapt(module: Any) -> None:
    """Wraps the methods of that module's `Trainer`."""
    kind, package = module.Trainer, module.__name__.partition(".")[0]
    fit = kind.fit

    @functools.wraps(fit)
    @loading.exiting_at_verdict()
    def fit_in_place(trainer: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if not loading.is_adapted():
            fit(trainer, model, *arguments, **keywords)
            return
        is_set_up = is_a(trainer.strategy, "DDPStrategy") and trainer.num_nodes == int(os.environ["GROUP_WORLD_SIZE"])
        full_size = loading.begin_training(is_a(trainer.strategy, "FSDPStrategy"), must_load_again=not is_set_up)
        limits.check(trainer, model, package)
        if os.environ["RANK"] == "0":
            loggers.resume(trainer, trackers.recorded())
        cli.allow_the_jobs_own_config(trainer, output_of(trainer))
        with _Training(trainer, model, full_size, package).installed():
            fit(trainer, model, *arguments, **keywords)

    nodes.give_the_jobs_nodes(kind)
    kind.fit = fit_in_place
    for name in ("validate", "test", "predict"):
        setattr(kind, name, _outside_training(getattr(kind, name)))


def _outside_training(method: Any) -> Any:
    """Wraps a method that evaluates or predicts. Predictions stay with their process, so they keep to the true size."""

    @functools.wraps(method)
    def call(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        if not loading.has_begun():
            return method(trainer, *arguments, **keywords)
        loading.configure_nccl(is_sharded=is_a(trainer.strategy, "FSDPStrategy"))
        if loading.is_loading() and not dist.is_initialized():
            dist.init_process_group(timeout=getattr(trainer.strategy, "_timeout", None))
        name = f"{method.__name__}_loop"
        is_for_all = name != "predict_loop" and is_a(trainer.strategy, "DDPStrategy", "FSDPStrategy")
        with (
            loading.at_true_size(lambda: _adopt_ranks(trainer.strategy)),
            replaced(getattr(trainer, name), run=functools.partial(_evaluate, trainer, name))
            if is_for_all
            else evaluation.sharing_out(trainer),
            _setting_up_data_at_full_size(trainer) if is_for_all else nullcontext(),
        ):
            return method(trainer, *arguments, **keywords)

    return call


def _setting_up_data_at_full_size(trainer: Any) -> AbstractContextManager[None]:
    """Shows the full size to a DataModule's `setup`, which may divide its batch size by that."""
    hooks = sys.modules[type(trainer.fit_loop).__module__].call
    call_hook = hooks._call_lightning_datamodule_hook

    def call(own: Any, name: str, *arguments: Any, **keywords: Any) -> Any:
        is_shown = name == "setup" and dist.is_initialized()
        with identity.showing(dist.get_rank(), loading.full_size) if is_shown else nullcontext():
            return call_hook(own, name, *arguments, **keywords)

    return replaced(hooks, _call_lightning_datamodule_hook=call)


@loading.exiting_at_verdict()
def _evaluate(trainer: Any, name: str) -> Any:
    training = turns.outside_training(loading.full_size, trainer.lightning_module, script_state(trainer))
    training.ranks.show_in_framework = functools.partial(_show_rank, trainer)
    return evaluation.Evaluation(trainer, trainer, name, training).run()


def _show_rank(trainer: Any, rank: int) -> AbstractContextManager[None]:
    return evaluation.show_rank(trainer, rank, loading.full_size // int(os.environ["LOCAL_WORLD_SIZE"]))


def _adopt_ranks(strategy: Any) -> None:
    """Updates the strategy's ranks. Lightning reads them from the environment, but caches its number of nodes."""
    for owner in filter(None, (strategy, strategy.launcher)):
        owner.num_nodes = int(os.environ["GROUP_WORLD_SIZE"])
    strategy.set_world_ranks()


class _Training:
    """One call of `Trainer.fit()`."""

    def __init__(self, trainer: Any, model: Any, full_size: int, package: str) -> None:
        self._trainer, self._full_size, self._package = trainer, full_size, package
        self._fit, self._epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._output, self._training = output_of(trainer), training_of(trainer, model)
        self._ddp, self._virtual = wrappers.Renewable(), VirtualRanks(full_size, int(os.environ["RANK"]))
        self._virtual.show_in_framework = functools.partial(_show_rank, trainer)
        self._rank_zero = RankZero(
            functools.partial(loggers.runs_of, trainer), functools.partial(loggers.resume, trainer)
        )
        self._resumed: dict[str, Any] = {}  # the checkpoint that the script has asked for
        self._settings: Settings = {}  # as they were before that was loaded
        self._setting_up, self._sanity = ExitStack(), SanityCheck(trainer)

    @contextmanager
    def installed(self) -> Iterator[None]:
        connector, resume_end = self._trainer._checkpoint_connector, self._trainer._checkpoint_connector.resume_end
        restore = connector.restore_training_state

        def note_and_restore() -> None:
            self._settings = self._training.settings()
            restore()

        def keep_and_end() -> None:
            self._resumed = connector._loaded_checkpoint
            resume_end()

        with (
            self._setting_up,
            replaced(self._fit, run=self._run, setup_data=functools.partial(self._set_up_data, self._fit.setup_data)),
            replaced(self._trainer, _run_sanity_check=self._sanity.run),
            replaced(connector, resume_end=keep_and_end, restore_training_state=note_and_restore),
            replaced(self._trainer._signal_connector, register_signal_handlers=do_nothing),  # the agent stops it
        ):
            self._setting_up.enter_context(loading.exchanging())
            self._setting_up.enter_context(self._ddp.recording())
            yield

    def _set_up_data(self, setup_data: Callable[[], None]) -> None:
        """Replaces the script's loader before Lightning starts it, which draws the first epoch's seeds."""
        strategy, process = self._trainer.strategy, self._trainer.strategy.process_dataloader
        with (
            loading.exiting_at_verdict() if loading.is_loading() else nullcontext(),
            replaced(
                strategy, process_dataloader=lambda own: loaders.replace(process(own), self._virtual, self._position)
            ),
        ):
            setup_data()

    @loading.exiting_at_verdict()
    def _run(self) -> None:
        """Replaces `fit_loop.run`, and trains through all rounds."""
        trainer, fit = self._trainer, self._fit
        self._set_up()
        steps = Steps(trainer, self._loader, self._rounds, self._package)
        calls = Calls()
        epochs = Epochs(trainer, self._loop, self._rounds, self._checkpoints, calls)
        training = turns.Training(self._virtual, self._loop.script)
        validate = evaluation.Evaluation(trainer, self._epochs, "val_loop", training).run

        def validate_or_leave_nothing() -> Any:
            go_back = self._rounds.checks.remember()  # a roll-back does not cover torchmetrics' states
            try:
                return validate()
            except BaseException:
                go_back()
                raise

        def train() -> None:
            self._sanity.begin_round(self._rounds.replica, self._virtual.is_full)
            epochs.train()

        try:
            with (
                replaced(self._epochs.val_loop, run=validate_or_leave_nothing),
                # The agent stops the job. A collective in each micro-batch would make lenders wait for their borrowers.
                replaced(self._epochs, _broadcast_sigterm_tensor=do_nothing),
                turns.within(trainer, training),
                monitors.voting(trainer, self._virtual),
                replaced(self._epochs.automatic_optimization, **calls.expect(_make_closure=steps.make_closure)),
                replaced(trainer.strategy, save_checkpoint=self._save),
            ):
                self._rounds.run(self._adopt_world, train)
        except BaseException:
            trainer.strategy.model = trainer.lightning_module  # the teardown would ask a DDP that has no group
            raise
        self._checkpoints.replace_lost_files()
        fit.on_run_end()

    def _save(self, *arguments: Any, **keywords: Any) -> None:
        self._rounds.check_drift()
        self._checkpoints.save_together(*arguments, **keywords)

    def _set_up(self) -> None:
        trainer, fit = self._trainer, self._fit
        limits.check_callbacks(trainer)
        fit.setup_data()
        found = fit._combined_loader.flattened if fit._combined_loader is not None else []
        if len(found) != 1:
            raise UnsupportedScript(f"The script trains on {len(found)} DataLoaders", "Use one")
        settings = self._training.settings() | self._settings  # before the hooks, as in a held job
        loader = self._loader = found[0]
        self._virtual.local[0].entry[evaluation.VALIDATED] = evaluation.count_loaders(self._epochs.val_loop)
        if trainer.enable_validation and self._full_size > 1:
            evaluation.note_data(trainer, self._virtual, loader)
        fit.on_run_start()
        for inner in (fit, self._epochs, self._epochs.val_loop):
            inner.on_iteration_done()  # Lightning's own way of resuming is not used
        self._setting_up.close()
        self._rank_zero.note_set_up([trainer.lightning_module, *trainer.callbacks, *trainer.loggers])

        self._forward = vars(trainer.lightning_module).get("forward")
        self._loop = Loop(trainer, loader, script_state(trainer))
        self._sanity.add_to(self._loop.script)
        self._checkpoints = LightningCheckpoints(trainer, self._loop, self._output, loader.settings, self._training)
        self._checkpoints.settings = settings
        if self._resumed:
            self._checkpoints.resume_as_the_script_asks(self._resumed, Path(trainer.ckpt_path))
            self._resumed = {}
        self._rounds = self._rounds_for(loader)
        self._rounds.checks.decisions = lambda: (passes.rates_of(trainer.optimizers), trainer.should_stop)
        self._rounds.checks.hooks_read_batches = limits.reads_batches(trainer, "on_train_batch_end")
        replica = self._rounds.replica
        replica.step, total = trainer.global_step, trainer.estimated_stepping_batches
        self._rounds.accumulation = lambda: trainer.accumulate_grad_batches
        replica.total = int(total) if 0 <= total < sys.maxsize else None
        self._checkpoints.committed_loop = lambda: replica.committed("loop")

    def _rounds_for(self, loader: loaders.FirstBatches) -> rounds.Rounds | Restarts:
        trainer, shared = self._trainer, (self._checkpoints, loader, self._loop.script, self._virtual, self._rank_zero)
        if is_a(trainer.strategy, "FSDPStrategy"):
            return Restarts(trainer.strategy.model, trainer.optimizers, self._loop, *shared)
        return rounds.Rounds(self._package, self._parts(), self._ddp, *shared)

    def _parts(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "model": trainer.lightning_module,
            "optimizers": list(trainer.optimizers),
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            "precision": trainer.precision_plugin,
            "averages": averages(trainer),
            "loop": self._loop,
        }

    def _position(self) -> tuple[int, int]:
        return self._trainer.current_epoch, self._epochs.batch_progress.current.ready

    def _adopt_world(self) -> None:
        """Gives Lightning the round's ranks, and cleans up after an interrupted step or validation."""
        trainer, module, validation = self._trainer, self._trainer.lightning_module, self._epochs.val_loop
        _adopt_ranks(trainer.strategy)
        trainer.training, module._current_fx_name = True, None
        vars(module).pop("forward", None)  # Lightning replaces it for the length of a call
        vars(module).update({"forward": self._forward} if self._forward else {})
        validation._results.reset()
        validation._combined_loader = None  # it is sharded for the old world size
        replica = self._rounds.replica
        places = messages.gather([replica.round or 0, replica.step, replica.stage])
        results.share(trainer, source=places.index(max(places)))
