"""Lets a held job's Lightning Trainer resume from its newest complete checkpoint, and save when it is told to stop.

Lightning's callbacks save from the middle of its loop, and it repeats or leaves out work when it resumes from there. So
whenever the script has saved, this saves once more at the next point between two batches.
"""

import functools
import inspect
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader

from elasticjob.training.frameworks import loading
from elasticjob.training.frameworks.checkpoints import loop_of
from elasticjob.training.frameworks.held import hooks, order
from elasticjob.training.frameworks.held.checkpoints import Held, lacks
from elasticjob.training.frameworks.held.reads import Reads
from elasticjob.training.frameworks.held.resumption import Resumption
from elasticjob.training.frameworks.held.workers import PersistentWorkers, states_from
from elasticjob.training.frameworks.lightning import checkpoints, cli, evaluation, loop, nodes
from elasticjob.training.frameworks.lightning.sanity import SanityCheck
from elasticjob.training.frameworks.lightning.set_ups import SetUps
from elasticjob.training.frameworks.patches import do_nothing, is_a, replaced, replaced_in_class
from elasticjob.training.frameworks.script_state import attributes, containers
from elasticjob.training.frameworks.virtual import readers, same_data, samples
from elasticjob.training.model_state import generators, optimizers

log = logging.getLogger(__name__)

_NEEDED = (
    *(f"fit_loop.{name}" for name in ("on_run_start", "on_advance_start", "on_advance_end", "on_iteration_done")),
    *(f"fit_loop.epoch_loop.{name}" for name in ("reset", "on_run_start", "on_advance_end", "update_lr_schedulers")),
    *(
        "fit_loop._combined_loader",
        "fit_loop._data_fetcher",
        "fit_loop._last_train_dl_reload_epoch",
        "fit_loop.setup_data",
        "fit_loop.epoch_loop.val_loop.setup_data",
        "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
        "_checkpoint_connector.resume_start",
        "_checkpoint_connector.restore_training_state",
    ),
    *("_logger_connector._callback_metrics", "_signal_connector.register_signal_handlers", "_run_sanity_check"),
)


def adapt(module: Any) -> None:
    """Wraps the methods of that module's `Trainer`."""
    kind, package = module.Trainer, module.__name__.partition(".")[0]
    fit = kind.fit

    @functools.wraps(fit)
    @loading.exiting_at_verdict()
    def fit_held(trainer: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
        loading.note_training()
        if "run" in vars(trainer.fit_loop):  # a callback may search for a learning rate by training
            return fit(trainer, model, *arguments, **keywords)
        cli.allow_the_jobs_own_config(trainer, output := checkpoints.output_of(trainer))
        held = Held(
            output,
            checkpoints.training_of(trainer, model),
            lambda: trainer.strategy.root_device,
        )
        spawns = getattr(trainer.strategy, "_start_method", "popen") != "popen"
        if spawns or lacks(trainer, _NEEDED, f"{package} {sys.modules[package].__version__}"):
            call = inspect.signature(fit).bind(trainer, model, *arguments, **keywords)
            held.begin(call.arguments.get("ckpt_path"))
            call.arguments["ckpt_path"] = held.path_of_the_first_start()
            fit(*call.args, **call.kwargs)
        else:
            with held.forgetting_a_false_start(), _Training(trainer, held).installed():
                fit(trainer, model, *arguments, **keywords)
        return held.end()

    nodes.give_the_jobs_nodes(kind)
    kind.fit = fit_held


class _Training:
    """Patches a Lightning Trainer for one call of `fit()`, and tracks its position in the data."""

    def __init__(self, trainer: Any, held: Held) -> None:
        self._trainer, self._fit, self._batches = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._held = held
        self._resumed: Resumption | None = None
        self._added: dict[str, Any] = {}  # what the adapter added to a checkpoint from before the job was held
        self._replayed: dict[str, Any] | None = None  # the order of an epoch that is being resumed
        # The state before the epoch's "hooks", when its loaders were started ("at iter"), and "at first batch".
        self._order: dict[str, Any] = {}
        self._reads: Reads | None = None  # the epoch's, if its order is not set at its start
        self._workers = PersistentWorkers(self._all_loaders)
        self._workers_at_iter: dict[str, Any] = {}
        self._set_ups, self._sanity = SetUps(trainer), SanityCheck(trainer)
        self._has_started_as_before = False  # the loaders, in a job that resumes within its first epoch
        self._is_save_due, self._step = False, 0
        self._weights = hooks.DeferredLoad(trainer.strategy.load_model_state_dict)
        self._patches, self._loading = ExitStack(), ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer, fit, batches = self._trainer, self._fit, self._batches
        loaders = sys.modules[type(fit).__module__].CombinedLoader
        start = loaders.__iter__
        with self._patches, self._loading:
            self._patches.enter_context(self._held.deferring_termination())
            self._patches.enter_context(self._workers.installed())
            self._patches.enter_context(replaced(trainer._signal_connector, register_signal_handlers=do_nothing))
            self._patches.enter_context(replaced(trainer, _run_sanity_check=self._sanity.run))
            self._wrap(trainer._checkpoint_connector, resume_start=self._load, restore_training_state=self._restore)
            self._wrap(fit, run=self._run, setup_data=self._set_up_data)
            self._wrap(batches.val_loop, setup_data=self._set_ups.for_validation)
            self._patches.enter_context(replaced_in_class(loaders, __iter__=lambda own: self._start(start, own)))
            self._loop_patches = (
                (trainer, {"save_checkpoint": self._note_save}),
                (fit, {"on_run_start": self._begin, "on_advance_start": self._begin_epoch}),
                (fit, {"on_advance_end": self._end_epoch}),
                (batches, {"reset": self._reset, "on_run_start": self._begin_batches}),
                (batches, {"on_advance_end": self._end_batch}),
            )
            yield

    def _wrap(self, owner: Any, **wrappers: Any) -> None:
        """Replaces methods of `owner` with wrappers, each of which gets the stock method as its first argument."""
        methods = {name: functools.partial(wrapper, getattr(owner, name)) for name, wrapper in wrappers.items()}
        self._patches.enter_context(replaced(owner, **methods))

    def _load(self, resume_start: Any, path: Any = None, *arguments: Any, **keywords: Any) -> None:
        """Loads the job's own checkpoint if it has one, or else the one that it began from."""
        if hasattr(self, "_script"):
            return resume_start(path, *arguments, **keywords)  # type: ignore[no-any-return]
        self._held.begin(path)
        if any(is_a(callback, "LearningRateFinder", "BatchSizeFinder") for callback in self._trainer.callbacks):
            log.warning("A restart repeats this call of fit() from its start, since a callback tunes by training.")
            self._patches.close()  # its trial runs would use up the job's checkpoint, and be saved as steps
            return resume_start(self._held.path_of_the_first_start(), *arguments, **keywords)  # type: ignore[no-any-return]
        if self._trainer.strategy.restore_checkpoint_after_setup:  # as FSDP does, which loads its optimizers here
            self._held.note_settings()
        if not (resumed := self._held.find()):
            return resume_start(self._held.path_to_begin_from(), *arguments, **keywords)  # type: ignore[no-any-return]
        with replaced(torch, load=functools.partial(checkpoints.load_any_class, torch.load)):
            resume_start(resumed.path, *arguments, **keywords)
        self._resumed = resumed
        if resumed.record:
            self._set_ups.resume_from(resumed.record)
        self._keep_the_callbacks_folders()
        self._loading.enter_context(optimizers.exact_loading())
        if (
            is_a(strategy := self._trainer.strategy, "DDPStrategy", "SingleDeviceStrategy")
            and not strategy.handles_gradient_accumulation
        ):
            self._loading.enter_context(replaced(strategy, load_model_state_dict=self._weights))
        if resumed.record is None:
            self._added = loop_of(self._trainer._checkpoint_connector._loaded_checkpoint[checkpoints.ADDED])
        return None

    def _restore(self, restore_training_state: Any) -> None:
        self._held.note_settings()
        restore_training_state()

    def _keep_the_callbacks_folders(self) -> None:
        """Sends checkpoints where they went before. In a logger's new version, a callback would forget its best."""
        states = self._trainer._checkpoint_connector._loaded_checkpoint.get("callbacks", {})
        for callback in self._trainer.checkpoint_callbacks:
            if (folder := states.get(callback.state_key, {}).get("dirpath")) and folder != callback.dirpath:
                link, callback.dirpath = Path(callback.dirpath), folder
                if self._trainer.is_global_zero and Path(folder).is_dir():
                    with suppress(OSError):  # it is only for a script that looks in its logger's folder
                        link.parent.mkdir(parents=True, exist_ok=True)
                        link.symlink_to(folder)

    def _set_up_data(self, setup_data: Any) -> None:
        if self._fit._combined_loader is None and not hasattr(self, "_script"):
            self._set_ups.for_training(setup_data)
        else:
            setup_data()

    def _start(self, start: Any, loaders: Any) -> Any:
        """Starts the loaders. Lightning does that for the first epoch before training begins, so it resumes here."""
        if loaders is self._fit._combined_loader:
            if not hasattr(self, "_script"):
                self._held.note_settings()  # before the batch size is restored
                with replaced_in_class(type(self._trainer), current_epoch=0, global_step=0):  # as at first
                    self._held.note_samples(loaders.flattened)
            record = self._resumed.record if self._resumed and not hasattr(self, "_script") else None
            if record and record["epoch_has_begun"] and record["epoch"] == 0:
                order.restore_order(loaders.flattened, record["order"]["at iter"])
                self._has_started_as_before = True
            self._order["at iter"] = order.read_start(loaders.flattened, getattr(self, "_script", None))
            self._workers_at_iter = self._workers.read("train")
        return start(loaders)

    def _run(self, run: Any) -> None:
        """Runs the stock loop. Lightning is not told that it resumes, since its counters stand between two batches."""
        fit = self._fit
        for owner, wrappers in self._loop_patches:
            self._wrap(owner, **wrappers)
        if not self._resumed:
            run()
            return
        for inner in (fit, self._batches, self._batches.val_loop):
            inner.on_iteration_done()
        # An epoch that has begun is finished, even if its last step was the run's, and the hooks see training end.
        is_done = type(fit).done.fget
        with replaced_in_class(type(fit), skip=False, done=property(lambda _: not self._replayed and is_done(fit))):
            run()

    def _begin(self, on_run_start: Any) -> None:
        """Runs `on_run_start`, and gives a resumed training what its checkpoint lacks."""
        trainer, resumed = self._trainer, self._resumed
        self._loading.close()
        self._held.check_settings()
        go_back = hooks.settings_of(trainer.optimizers)
        on_run_start()
        self._script = loop.script_state(trainer, with_lightnings_callbacks=False)  # which resume by themselves
        self._sanity.add_to(self._script)
        self._workers.attributes = self._script.attributes
        if resumed:
            go_back()
            if resumed.record:  # first, since the weights may have a buffer that training has made
                self._script.restore(resumed.record["script"])
            self._weights.load()
        if resumed and (record := resumed.record):
            resumed.restore_own_values(self._script, [trainer.lightning_module])
            trainer.should_stop, trainer.accumulate_grad_batches = record["should_stop"], record["accumulation"]
            trainer._logger_connector._callback_metrics = containers.decode(record["metrics"])
            self._set_ups.restore_epochs(record)
            order.restore_order(self._loaders, record["order"]["now"])
            self._workers.restore(record["workers"], "eval" if self._has_started_as_before else "")
            if record["epoch_has_begun"]:
                self._replayed = record["order"] | {"ahead": record["read_ahead"], "reads": record["reads"]}
        elif resumed:
            self._take_over(resumed)
        self._step = trainer.global_step
        if resumed and not self._has_the_samples_of(resumed):
            raise same_data.other_samples("training")

    def _has_the_samples_of(self, resumed: Resumption) -> bool:
        """Whether the data begins as it first did, or else is as it was at that checkpoint.

        The script's own hooks may have loaded a state that changes it.
        """
        if not samples.differ(self._held.samples, resumed.samples):
            return True
        record = resumed.record or {}
        saved = record.get("saved_samples")
        return saved is not None and not samples.differ(self._read_samples(record["epoch_has_begun"]), saved)

    def _read_samples(self, epoch_has_begun: bool) -> samples.Checksums:
        """Returns the checksums of the loaders or, just before a reload, of the datasets that the script keeps."""
        if self._set_ups.has_more_to_read(epoch_has_begun):
            return samples.of_held(dict(enumerate(self._loaders)))
        spaces = {key: owner.space for key, owner in self._script.attributes.owners.items() if not owner.is_data}
        kept = {f"{key}.{n}": v for key, space in spaces.items() for n, v in space.items() if is_a(v, "Dataset")}
        return samples.of_held({name: DataLoader(dataset) for name, dataset in kept.items()})

    def _take_over(self, resumed: Resumption) -> None:
        """Resumes from a checkpoint from before the job was held, where this rank's cursor has the order of samples."""
        place = loop.Loop(self._trainer, SimpleNamespace(seed=0), loop.script_state(self._trainer))
        place.load_state_dict(self._added)
        resumed.restore_own_values(self._script, [self._trainer.lightning_module, *loop.averages(self._trainer)])
        generators.write(resumed.generators)
        cursor = readers.order_of(resumed.entry, "[0]")
        if cursor:
            order.restore_order(self._loaders, cursor["now"])
        if place.epoch_is_ending:  # the script's hooks have seen its end
            self._batches.update_lr_schedulers("epoch", update_plateau_schedulers=True)
            self._fit.epoch_progress.increment_completed()
        elif place.epoch_has_begun:
            self._replayed = {"batch is ending": place.batch_is_ending}
            if cursor and cursor[readers.EPOCH] == self._trainer.current_epoch:
                numbers = {"attributes": attributes.encode(self._added["numbers"])}
                self._replayed |= {name: cursor[name] | numbers for name in (readers.AT_ITER, readers.AT_FIRST_BATCH)}
        workers = readers.persistent_workers_of(resumed.entry, self._trainer.current_epoch)
        evaluations = (f"eval {number}" for number in range(resumed.entry.get(evaluation.VALIDATED, 0)))
        self._workers.restore(states_from("train 0", workers, evaluations))

    def _begin_epoch(self, on_advance_start: Any) -> None:
        """Runs `on_advance_start`. In a resumed epoch its changes are undone, as the checkpoint already has them."""
        if self._replayed is None:
            self._weights = hooks.DeferredLoad(do_nothing)  # which frees the checkpoint
            self._order["hooks"] = order.read_start(self._loaders, self._script)
            on_advance_start()
            return
        progress = self._fit.epoch_progress
        counts, go_back = progress.state_dict(), hooks.settings_of(self._trainer.optimizers)
        start = self._order["hooks"] = self._replayed.get("hooks")
        with (
            order.repeating(self._loaders, self._script, start),
            self._weights.undoing_changes(self._trainer.lightning_module),
        ):
            on_advance_start()
        go_back()
        progress.load_state_dict(counts)

    def _reset(self, reset: Any) -> None:
        if self._replayed is None:
            reset()

    def _begin_batches(self, on_run_start: Any, fetcher: Any) -> None:
        """Starts an epoch's batches. A resumed epoch rereads its first ones, so samplers and workers draw as before."""
        replayed, self._replayed, progress = self._replayed, None, self._batches.batch_progress
        if replayed is None:
            on_run_start(fetcher)
            self._order["at first batch"] = order.read_start(self._loaders, self._script)
            self._follow_reads(fetcher, None)
            return
        with order.repeating(self._loaders, self._script, start := replayed.get("at first batch")):
            last_start, at_iter = self._order.get("at iter"), replayed.get("at iter")
            with replaced(progress.current, ready=0), order.repeating(self._loaders, self._script, at_iter):
                on_run_start(fetcher)  # which starts the loaders, except in the first epoch
                if self._order.get("at iter") is last_start and not self._has_started_as_before:
                    iter(fetcher)
            if start:
                order.restore_order(self._loaders, start)
            self._order["at first batch"] = start or order.read_start(self._loaders, self._script)
            self._follow_reads(fetcher, replayed.get("reads"))
            for _ in range(progress.current.ready):
                next(fetcher)
        if replayed.get("ahead") is not None and (ahead := self._script.unpickled(replayed["ahead"])):
            fetcher.batches = ahead
        self._trainer._logger_connector._first_loop_iter = False if progress.current.ready else None
        if replayed.get("batch is ending"):
            self._batches.on_advance_end(fetcher)

    def _follow_reads(self, fetcher: Any, saved: torch.Tensor | None) -> None:
        self._reads = None if order.is_set_at_the_start(self._loaders) else Reads(self._script.attributes, saved)
        if self._reads:
            fetcher.iterator = self._reads.following(fetcher.iterator)

    def _note_save(self, save_checkpoint: Any, filepath: Any, *arguments: Any, **keywords: Any) -> None:
        self._is_save_due = True
        self._held.before_save(filepath)
        save_checkpoint(filepath, *arguments, **keywords)

    def _end_batch(self, on_advance_end: Any, *arguments: Any) -> None:
        on_advance_end(*arguments)
        has_stepped, self._step = self._trainer.global_step > self._step, self._trainer.global_step
        if has_stepped:  # otherwise it has accumulated gradients, which no checkpoint holds
            self._held.vote()
            if not self._batches.done:
                self._save_if_due(epoch_has_begun=True)

    def _end_epoch(self, on_advance_end: Any) -> None:
        on_advance_end()
        self._is_save_due |= not (self._set_ups.has_more_to_read(False) or self._fit.done)
        self._save_if_due(epoch_has_begun=False)

    def _save_if_due(self, epoch_has_begun: bool) -> None:
        trainer, step = self._trainer, self._trainer.global_step
        is_stopping = self._held.is_stopping and (epoch_has_begun or not self._fit.done)
        is_due, self._is_save_due = self._is_save_due or is_stopping, False
        place = trainer.current_epoch, self._batches.batch_progress.current.ready, epoch_has_begun
        if is_due and self._set_ups.is_within_a_reload(epoch_has_begun):
            log.warning("The job will not resume from this step, but from before it last reloaded its data.")
        elif is_due and self._held.are_in_step(*place):
            path, plugin = self._held.location(step, "held.ckpt"), trainer.strategy.checkpoint_io
            with replaced(trainer.strategy, _checkpoint_io=getattr(plugin, "checkpoint_io", plugin)):  # synchronously
                trainer.save_checkpoint(path, weights_only=False)
            training = self._workers_at_iter if epoch_has_begun else self._workers.read("train")
            fields = {
                "epoch": trainer.current_epoch,
                "epoch_has_begun": epoch_has_begun,
                **self._set_ups.export(),
                "should_stop": bool(trainer.should_stop),
                "accumulation": trainer.accumulate_grad_batches,
                "metrics": containers.encode(dict(trainer._logger_connector._callback_metrics)),
                "order": self._order | {"now": order.read_order(self._loaders)},
                "reads": self._reads and self._reads.export(),
                "workers": self._workers.read("eval") | training,
            }
            if checkpoints.loads_a_state(trainer):
                fields["saved_samples"] = self._read_samples(epoch_has_begun)
            ahead = getattr(self._fit._data_fetcher, "batches", []) if epoch_has_begun else []
            self._held.note(step, path, self._script, ahead, **fields)
            self._held.complete()
            self._is_save_due = False
        if is_stopping:
            self._held.stop()

    def _all_loaders(self) -> dict[str, Any]:
        """Returns the loaders by name."""
        combined = {"train": self._fit._combined_loader, "eval": self._batches.val_loop._combined_loader}
        return {
            f"{use} {number}": loader
            for use, loaders in combined.items()
            for number, loader in enumerate(getattr(loaders, "flattened", ()))
        }

    @property
    def _loaders(self) -> Any:
        return self._fit._combined_loader.flattened
