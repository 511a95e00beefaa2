"""Enters Trainer's own loop once to set it up, once in each round, and once to finish."""

import functools
import inspect
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from elasticjob.training.frameworks import accelerate, epoch_hooks, loading, rounds, trackers
from elasticjob.training.frameworks.checks import world
from elasticjob.training.frameworks.patches import Calls, do_nothing, is_a, replaced
from elasticjob.training.frameworks.rank_zero import RankZero
from elasticjob.training.frameworks.restarts import Restarts
from elasticjob.training.frameworks.trainer import evaluation, limits, loggers
from elasticjob.training.frameworks.trainer.checkpoints import TrainerCheckpoints, asked_for, require_best, training_of
from elasticjob.training.frameworks.trainer.loop import Loop, Position
from elasticjob.training.frameworks.trainer.steps import Steps
from elasticjob.training.frameworks.trainer.streams import StreamedLoader
from elasticjob.training.frameworks.virtual import passes, turns
from elasticjob.training.frameworks.virtual.loader import FullSizeLoader, IndexedLoader, is_a_stream
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.groups import wrappers


def adapt(module: Any) -> None:
    """Wraps the methods of `transformers.trainer.Trainer`."""
    train = module.Trainer.train

    @functools.wraps(train)
    @loading.exiting_at_verdict()
    def train_in_place(
        trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **more: Any
    ) -> Any:
        if not loading.is_adapted():
            return train(trainer, resume_from_checkpoint, trial, *rest, **more)
        asked = asked_for(trainer, resume_from_checkpoint)  # first, since a script may catch its error and try again
        full_size = loading.begin_training(is_sharded=getattr(trainer, "is_fsdp_enabled", False))
        limits.check(trainer, trial, full_size)
        training = _Training(trainer, full_size, asked)
        evaluate = trainer.evaluate  # it may come from a mixin or from the instance, where it is not yet wrapped
        wrapped = _at_full_size(lambda _, *arguments, **keywords: evaluate(*arguments, **keywords))
        with replaced(trainer, _inner_training_loop=training.run, evaluate=functools.partial(wrapped, trainer)):
            return train(trainer, None, None, *rest, **more)

    module.Trainer.train = train_in_place
    _wrap_evaluations(module.Trainer)

    def begin_subclass(kind: type, /, **keywords: Any) -> None:
        super(module.Trainer, kind).__init_subclass__(**keywords)
        _wrap_evaluations(kind)  # its own may go straight to the loop

    module.Trainer.__init_subclass__ = classmethod(begin_subclass)


def _wrap_evaluations(kind: type) -> None:
    for name in ("evaluate", "predict"):
        if inspect.isfunction(method := vars(kind).get(name)):
            setattr(kind, name, _at_full_size(method))


def _at_full_size(method: Any) -> Any:
    @functools.wraps(method)
    def call(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        if not loading.has_begun():
            return method(trainer, *arguments, **keywords)
        loading.configure_nccl(is_sharded=trainer.is_fsdp_enabled)
        with (
            nullcontext() if trainer.is_in_train else loading.exiting_at_verdict(),
            world.evaluating(),
            loading.at_true_size(accelerate.adopt_world),
            evaluation.as_at_full_size(trainer, loading.full_size),
        ):
            return method(trainer, *arguments, **keywords)

    return call


def _as_they_are(*objects: Any) -> Any:
    return objects if len(objects) > 1 else objects[0]


class _LeaveLoop(BaseException):
    """Breaks out of Trainer's loop before its first step, or before it ends the training."""


class _Training:
    """One call of `Trainer.train()`."""

    def __init__(self, trainer: Any, full_size: int, resume_from: str | None) -> None:
        self._trainer, self._full_size, self._resume_from = trainer, full_size, resume_from
        self._handler = handler = trainer.callback_handler
        handler.callbacks = [c for c in handler.callbacks if not is_a(c, "JITCheckpointCallback")]  # we save on leaving
        self._inner_loop, self._maybe_log_save_evaluate = trainer._inner_training_loop, trainer._maybe_log_save_evaluate
        self._on_epoch_begin, self._on_epoch_end = handler.on_epoch_begin, handler.on_epoch_end
        self._on_save = handler.on_save
        self._virtual = VirtualRanks(full_size, trainer.args.process_index)
        self._virtual.show_in_framework = functools.partial(evaluation.show_rank, trainer)
        evaluation.note_evaluated(trainer, self._virtual)
        self._rank_zero = RankZero(
            functools.partial(loggers.runs_of, trainer), functools.partial(loggers.start, trainer)
        )
        if trainer.args.process_index == 0:
            loggers.resume(trainer, trackers.recorded())
        self._position = Position(evaluates_first=trainer.args.eval_on_start)
        self._epoch_seen: int | None = None  # the latest epoch whose start callbacks have run in this process
        self._started_at, self._calls, self._training = time.time(), Calls(), training_of(trainer)

    def run(self, batch_size: int | None = None, **options: Any) -> Any:
        """Replaces `_inner_training_loop`: sets up, trains through all rounds, and lets Trainer finish."""
        trainer, position = self._trainer, self._position
        self._options = options | {"batch_size": batch_size}
        self._loader = self._full_size_loader()
        if self._full_size > 1:
            self._loader.checksums["evaluation"] = evaluation.checksum_of_data(trainer, self._virtual)
        with replaced(trainer, get_train_dataloader=lambda: self._loader):
            ddp = self._set_up()
            loop = self._loop = Loop(trainer, self._loader, position)
            self._checkpoints = TrainerCheckpoints(trainer, loop, self._loader, self._training, self._resume_from)
            self._checkpoints.settings = self._settings
            self._rounds = self._rounds_for(ddp)
            self._rounds.accumulation = lambda: trainer.args.gradient_accumulation_steps
            self._rounds.replica.total = loop.state.max_steps
            self._rounds.checks.decisions = lambda: (passes.rates_of([trainer.optimizer]), self._stops_epoch)
            steps = self._steps = Steps(trainer, loop, self._rounds, self._full_size)
            stepping = self._calls.expect(get_batch_samples=steps.get_batch_samples, training_step=steps.training_step)
            with (
                turns.within(trainer, turns.Training(self._virtual, loop.script)),
                replaced(trainer, **stepping),
                replaced(trainer, _maybe_log_save_evaluate=self._after_step_or_epoch, _save_checkpoint=self._save),
                replaced(self._handler, on_epoch_begin=self._begin_epoch, on_epoch_end=self._end_epoch),
                replaced(self._handler, on_save=self._after_save),
            ):
                self._rounds.run(self._adopt_world, self._train)
            require_best(trainer)
            trainer._total_loss_scalar += float(loop.loss)
            # Past the last epoch, the loop only finishes up. Its speed metrics must cover the whole training.
            with replaced(transformers.trainer, speed_metrics=self._speed_metrics):
                return self._enter(loop.state.num_train_epochs, 0)

    def _full_size_loader(self) -> FullSizeLoader:
        loader, position = self._trainer.get_train_dataloader(), self._position
        kind = functools.partial(StreamedLoader, self._trainer) if is_a_stream(loader) else IndexedLoader
        return kind(loader, self._virtual, lambda: (position.epoch, position.batch))

    def _set_up(self) -> wrappers.Renewable:
        """Lets Trainer make its optimizer, its scheduler and its DDP, and tell the callbacks that training begins."""
        trainer, begin, ddp = self._trainer, self._handler.on_train_begin, wrappers.Renewable()

        # After an evaluation, accelerate 1.16 would treat the model as already wrapped, and skip DDP.
        vars(trainer.model).pop("_is_accelerate_prepared", None)

        def begin_and_leave(*arguments: Any) -> None:
            self._settings = self._training.settings()  # before the hooks, as in a held job
            trainer.control = begin(*arguments)
            raise _LeaveLoop

        with (
            loading.exchanging(),
            ddp.recording(),
            replaced(self._handler, on_train_begin=begin_and_leave),
            suppress(_LeaveLoop),
        ):
            self._inner_loop(**self._options)
        trainer._created_lr_scheduler = False  # or each entry would make a new one
        self._rank_zero.note_set_up(self._handler.callbacks)
        return ddp

    def _rounds_for(self, ddp: wrappers.Renewable) -> rounds.Rounds | Restarts:
        trainer, optimizer = self._trainer, self._trainer.optimizer.optimizer
        shared = self._checkpoints, self._loader, self._loop.script, self._virtual, self._rank_zero
        if trainer.is_fsdp_enabled:
            return Restarts(trainer.model, [optimizer], self._loop, *shared)
        parts = {"model": trainer.model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}
        parts |= {"scaler": trainer.accelerator.scaler, "loop": self._loop}
        return rounds.Rounds("transformers", parts, ddp, *shared)

    def _adopt_world(self) -> None:
        trainer = self._trainer
        accelerate.adopt_world()
        accelerate.forget_step(trainer.optimizer)
        vars(trainer).pop("_eval_dataloaders", None)  # they are sharded for the old world size
        state = trainer.state = self._loop.state
        state.is_world_process_zero = trainer.is_world_process_zero()

    def _train(self) -> None:
        """Trains in one round, after any logging, evaluation or save that was pending at the last commit."""
        trainer, position = self._trainer, self._position
        self._steps.begin_round()
        if position.evaluates_first:
            with world.evaluating():
                trainer._evaluate(None, self._options["ignore_keys_for_eval"], skip_scheduler=True)
            position.evaluates_first = False
            self._commit_stage()
        with suppress(_LeaveLoop):
            self._after_step_or_epoch()
            if position.epoch_has_begun and (position.batch == self._loop.epoch_batches or self._stops_epoch):
                self._begin_epoch()
                self._end_epoch()
                self._after_step_or_epoch()
            self._enter(position.epoch, position.batch)

    def _enter(self, epoch: int, batch: int) -> Any:
        """Enters Trainer's loop at that epoch and batch, by resuming from a stub checkpoint with only the position.

        The live TrainerState is put back before the first step.
        """
        trainer, loop, accumulation = self._trainer, self._loop, self._trainer.args.gradient_accumulation_steps
        step = epoch * -(-loop.epoch_batches // accumulation) - (-batch // accumulation)
        attributes, until_it_begins = loop.script.attributes.changes(), ExitStack()
        made = {"create_optimizer": trainer.optimizer, "create_scheduler": trainer.lr_scheduler}
        made["create_optimizer_and_scheduler"] = None  # a subclass may make new ones whenever these are called
        skipping = {"skip_first_batches": lambda loader, _: loader}

        def give_state_back(*_: Any) -> Any:
            until_it_begins.close()
            trainer.state = loop.state
            loop.script.attributes.restore(attributes)
            return trainer.control

        with (
            tempfile.TemporaryDirectory(dir=loading.private_folder()) as folder,
            replaced(self._handler, on_train_begin=give_state_back),
            replaced(trainer.args, eval_on_start=False, ignore_data_skip=False),
            replaced(trainer.accelerator, free_memory=do_nothing),
            until_it_begins,
            replaced(transformers.trainer, **(self._calls.expect(**skipping) if batch else skipping)),
            replaced(trainer, **{name: lambda *_, found=found, **__: found for name, found in made.items()}),
        ):
            if trainer.is_fsdp_enabled:  # it would shard the model a second time, and look for weights in that folder
                until_it_begins.enter_context(replaced(trainer.accelerator, prepare=_as_they_are))
                until_it_begins.enter_context(replaced(trainer, _load_from_checkpoint=do_nothing))
                # 4.57 would first take FSDP1's wrappers off.
                until_it_begins.enter_context(replaced(transformers.trainer, unwrap_model=lambda model, **_: model))
            place = replace(
                loop.state, global_step=step, log_history=[], stateful_callbacks={}, best_model_checkpoint=None
            )
            place.save_to_json(Path(folder, "trainer_state.json"))
            return self._inner_loop(**self._options | {"resume_from_checkpoint": folder})

    def _speed_metrics(self, split: str, _: float, **counts: Any) -> Any:
        return transformers.trainer_utils.speed_metrics(split, self._started_at, **counts)

    @property
    def _stops_epoch(self) -> bool:
        return bool(self._trainer.control.should_epoch_stop or self._trainer.control.should_training_stop)

    def _begin_epoch(self, *_: Any) -> Any:
        """Calls `on_epoch_begin` once an epoch in each process.

        Its changes to the state count only once for the job.
        """
        trainer, position = self._trainer, self._position

        def hook() -> None:
            trainer.control = self._on_epoch_begin(trainer.args, trainer.state, trainer.control)

        if not position.epoch_has_begun:
            epoch_hooks.run_as_every_rank(hook, self._virtual, self._rounds.replica)
            position.epoch_has_begun = True
            self._commit_stage()
        elif self._epoch_seen != position.epoch:
            self._rounds.repeat_alone(hook)
        self._epoch_seen = position.epoch
        return trainer.control

    def _end_epoch(self, *_: Any) -> Any:
        trainer, position = self._trainer, self._position
        trainer.control = self._on_epoch_end(trainer.args, trainer.state, trainer.control)
        position.epoch, position.batch, position.epoch_has_begun = position.epoch + 1, 0, False
        self._commit_stage()
        return trainer.control

    def _after_step_or_epoch(self, _: Any = None, grad_norm: Any = None, *__: Any, learning_rate: Any = None) -> None:
        """Commits a step, and then logs, evaluates and saves. Trainer's flags say what is due, and are in the state."""
        trainer, loop, position, control = self._trainer, self._loop, self._position, self._trainer.control
        if loop.state.global_step > self._rounds.replica.step:
            loop.grad_norm, position.learning_rate = grad_norm, learning_rate
            self._calls.check()
            self._rounds.commit()
        if control.should_log or control.should_evaluate or control.should_save:
            with world.evaluating():
                self._maybe_log_save_evaluate(
                    *(loop.loss, loop.grad_norm, trainer.model_wrapped, None, position.epoch),
                    *(self._options["ignore_keys_for_eval"], self._started_at),
                    learning_rate=position.learning_rate,
                )
            self._checkpoints.complete_together()
            self._commit_stage()
        is_over = trainer.control.should_training_stop or loop.state.global_step >= loop.state.max_steps
        if not position.epoch_has_begun and (is_over or position.epoch >= loop.state.num_train_epochs):
            raise _LeaveLoop

    def _commit_stage(self) -> None:
        """Commits a stage unless gradients, which are not in the state, are pending.

        transformers 4.57 carries some into the next epoch when an iterable dataset ends.
        """
        if not self._steps.has_gradients:
            self._rounds.commit_stage()

    def _save(self, *_: Any) -> None:
        self._commit_stage()  # so that a fault now does not repeat the evaluation
        self._rounds.check_drift()
        self._checkpoints.save_together()

    def _after_save(self, *arguments: Any, **keywords: Any) -> Any:
        """Tells the callbacks of a checkpoint, unless it could not be written."""
        if self._checkpoints.has_failed:
            self._trainer.control.should_save = False
            return self._trainer.control
        return self._on_save(*arguments, **keywords)
