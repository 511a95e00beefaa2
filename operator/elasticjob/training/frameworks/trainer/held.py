"""Lets a held job's Trainer resume from its newest complete checkpoint, and save when the job is told to stop."""

import collections
import functools
import itertools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import has_length

from elasticjob.training.errors import CannotResume
from elasticjob.training.frameworks import loading
from elasticjob.training.frameworks.held import hooks, order
from elasticjob.training.frameworks.held.checkpoints import Held, lacks
from elasticjob.training.frameworks.held.reads import Reads
from elasticjob.training.frameworks.held.resumption import Resumption
from elasticjob.training.frameworks.held.workers import PersistentWorkers, states_from
from elasticjob.training.frameworks.patches import do_nothing, is_a, replaced
from elasticjob.training.frameworks.trainer import checkpoints, evaluation, loop
from elasticjob.training.frameworks.trainer.read_ahead import ReadAhead
from elasticjob.training.frameworks.virtual import readers, same_data, samples
from elasticjob.training.model_state import generators, optimizers

_NEEDED = (
    "_save_checkpoint",
    "_maybe_log_save_evaluate",
    "get_batch_samples",
    "_load_from_checkpoint",
    "_issue_warnings_after_load",
    "_load_rng_state",
    "_load_best_model",
    "_load_optimizer_and_scheduler",
    "callback_handler.on_epoch_begin",
)
_OF_THIS_START = ("_globalstep_last_logged", "_total_loss_scalar", "_initial_global_step", "_train_batch_size")


def adapt(module: Any) -> None:
    """Wraps `train` of `transformers.trainer.Trainer`."""
    train = module.Trainer.train

    @functools.wraps(train)
    @loading.exiting_at_verdict()
    def train_held(trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **more: Any) -> Any:
        loading.note_training()
        if trial is not None and trainer.hp_search_backend:  # Trainer's own search begins each trial anew
            return train(trainer, resume_from_checkpoint, trial, *rest, **more)
        folder = Path(trainer.args.output_dir).absolute()
        resume_from_checkpoint = checkpoints.asked_for(trainer, resume_from_checkpoint)
        held = Held(str(folder), checkpoints.training_of(trainer), lambda: trainer.args.device)
        held.begin(resume_from_checkpoint)
        with ExitStack() as patches:
            if lacks(trainer, _NEEDED, f"transformers {transformers.__version__}"):
                path = held.path_of_the_first_start()
            else:
                patches.enter_context(held.forgetting_a_false_start())
                training = _Training(trainer, held, more.get("ignore_keys_for_eval", rest[0] if rest else None))
                patches.enter_context(training.installed())
                path = training.checkpoint()
            result = train(trainer, path, trial, *rest, **more)
        held.end()
        return result

    module.Trainer.train = train_held


def _load_on_a_real_device(load: Any, *arguments: Any, **keywords: Any) -> Any:
    """Calls `torch.load`. With several ranks on CPUs, transformers 4.57 asks for a device that torch lacks."""
    place = {"map_location": "cpu"} if str(keywords.get("map_location")) == "cpu:0" else {}
    return load(*arguments, **keywords | place)


class _Training:
    """Patches a Trainer for one call of `train()`, and tracks its position in the data."""

    def __init__(self, trainer: Any, held: Held, ignored_keys: Any) -> None:
        self._trainer, self._handler, self._ignored_keys = trainer, trainer.callback_handler, ignored_keys
        self._held, self._resumed = held, held.find()
        self._saved: dict[str, Any] | None = None  # its record, until training has gone on
        self._stock = {
            name: getattr(self._handler, name) for name in ("on_train_begin", "on_epoch_begin", "on_epoch_end")
        }
        self._stock |= {name: getattr(trainer, name) for name in (*_NEEDED[:3], "_load_best_model")}
        self._epoch, self._batch, self._epoch_has_begun, self._is_over = 0, 0, False, False
        self._has_begun = False
        self._starts: dict[str, Any] = {}  # the state before the epoch's "hooks" and its "batches", and its "workers"
        self._reads: Reads | None = None  # the epoch's, if its order is not set at its start
        self._workers = PersistentWorkers(self._all_loaders)
        self._saved_step: int | None = None
        self._read_ahead: ReadAhead | None = None  # from the epoch's first batch on
        self._to_read_again = 0  # how many batches, until a resumed epoch has gone on
        self._weights = hooks.DeferredLoad(lambda path, *_: checkpoints.load_weights(trainer, Path(path)))
        self._patches, self._loading = ExitStack(), ExitStack()
        self._rewound = ExitStack()  # open from a resumed epoch's start until its loader is back at its position

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._handler
        handler.callbacks = [c for c in handler.callbacks if not is_a(c, "JITCheckpointCallback")]  # this saves instead
        if self._resumed:
            self._loading.enter_context(optimizers.exact_loading())
            self._loading.enter_context(replaced(torch, load=functools.partial(_load_on_a_real_device, torch.load)))
            load = functools.partial(self._load_optimizer, trainer._load_optimizer_and_scheduler)
            self._loading.enter_context(replaced(trainer, _load_optimizer_and_scheduler=load))
            if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
                self._loading.enter_context(replaced(trainer, _load_from_checkpoint=self._weights))
        with (
            self._patches,
            self._loading,
            self._held.deferring_termination(),
            self._workers.installed(),
            replaced(
                handler, on_train_begin=self._begin, on_epoch_begin=self._begin_epoch, on_epoch_end=self._end_epoch
            ),
            replaced(trainer, _save_checkpoint=self._save, _maybe_log_save_evaluate=self._after_step_or_epoch),
            replaced(trainer, get_batch_samples=self._get_batch_samples, _load_best_model=self._load_best_model),
            replaced(trainer.args, **({"ignore_data_skip": False, "eval_on_start": False} if self._resumed else {})),
        ):
            yield

    def checkpoint(self) -> str | None:
        """Returns the checkpoint to resume from: the job's own if it has one, or else the one that it began from."""
        if self._resumed:
            return self._resumed.path
        asked = self._held.path_to_begin_from()
        is_torn = asked and loading.steps_taken and not Path(asked, checkpoints.TRAINER_STATE).exists()
        return None if is_torn else asked

    def _load_best_model(self) -> None:
        self._held.finish()
        if loading.steps_taken:
            checkpoints.require_best(self._trainer)
        self._stock["_load_best_model"]()

    def _load_optimizer(self, load: Any, *arguments: Any, **keywords: Any) -> None:
        self._held.note_settings()
        load(*arguments, **keywords)

    def _record_of(self, resumed: Resumption) -> dict[str, Any]:
        if resumed.record:
            return resumed.record
        own = json.loads(Path(resumed.path, checkpoints.ADDED).read_text())["loop"]
        script = {"attributes": own["numbers"], "switches": own["switches"], "tensors": {}}
        entry, place = resumed.entry, own["position"]
        is_read = place["epoch_has_begun"] and has_length(self._loader) and place["batch"] >= len(self._loader)
        evaluations = (f"eval {name}" for name in entry.get(evaluation.EVALUATED, ()))
        workers = states_from("train", readers.persistent_workers_of(entry, place["epoch"] + is_read), evaluations)
        starts: dict[str, Any] = {"workers": {name: workers[name] for name in workers.keys() & {"train"}}}
        found: dict[str, Any] = {"order": None, "starts": starts, "workers": workers, "reads": None}
        if cursor := readers.order_of(entry):
            found["order"] = cursor["now"] | {"generators": resumed.generators}
            if cursor[readers.EPOCH] == place["epoch"]:
                starts["batches"] = cursor[readers.AT_ITER] | {"attributes": own["numbers"]}
                found["states_ahead"] = {place["batch"]: entry[readers.AHEAD]}
        return dict(place) | {"script": script, "control": own["control"], **found}

    def _begin(self, *arguments: Any) -> Any:
        """Runs `on_train_begin`. On resuming, it restores what the checkpoint lacks and does what was due there."""
        trainer = self._trainer
        self._loading.close()
        with replaced(trainer, state=transformers.TrainerState()):  # as in the first start
            self._held.note_samples([getattr(self._loader, "base_dataloader", self._loader)])
        self._held.check_settings()
        if self._resumed and samples.differ(self._held.samples, self._resumed.samples):
            raise same_data.other_samples("training")
        if self._has_begun:
            self._begin_with_a_smaller_batch()
        self._has_begun = True
        go_back = hooks.settings_of([trainer.optimizer])
        trainer.control = self._stock["on_train_begin"](*arguments)
        self._script = loop.script_state(trainer, self._loader, _OF_THIS_START)
        self._workers.attributes = self._script.attributes
        if not self._resumed:
            return trainer.control
        saved = self._saved = self._record_of(self._resumed)
        go_back()
        self._weights.load()
        self._script.restore(saved["script"])
        if not self._resumed.record:
            checkpoints.load_carried(self._script, Path(self._resumed.path))
            self._resumed.restore_own_values(self._script, [trainer.model])
        generators.write(self._resumed.generators)
        if saved["order"]:  # Trainer would restore the generators too late, when it has read a step's batches
            order.restore_order(self._loader, saved["order"])
            self._patches.enter_context(replaced(trainer, _load_rng_state=do_nothing))
        ahead = self._script.unpickled(saved["read_ahead"]) if "read_ahead" in saved else {}
        read_ahead = functools.partial(ReadAhead, saved=ahead, states=saved.get("states_ahead"))
        skip = functools.partial(self._skip, transformers.trainer.skip_first_batches, read_ahead)
        self._patches.enter_context(replaced(transformers.trainer, skip_first_batches=skip))
        self._epoch, self._batch, self._epoch_has_begun = saved["epoch"], saved["batch"], saved["epoch_has_begun"]
        self._starts, self._saved_step = saved["starts"], trainer.state.global_step
        self._workers.restore(saved["workers"])
        vars(trainer.control).update(saved["control"])
        self._do_what_is_due()
        self._is_over = trainer.control.should_training_stop or trainer.state.global_step >= trainer.state.max_steps
        if not has_length(self._loader):
            self._go_to_epoch_of_stream()
        elif self._epoch_has_begun and self._batch >= len(self._loader):  # Trainer would go straight to the next
            self._end_epoch(trainer.args, trainer.state, trainer.control)
            self._do_what_is_due()
            self._is_over |= trainer.control.should_training_stop
        trainer.control.should_training_stop |= self._is_over
        return trainer.control

    def _begin_with_a_smaller_batch(self) -> None:
        """Follows `auto_find_batch_size`, which enters the loop again from its start after running out of memory."""
        if self._resumed:
            raise CannotResume(
                f"The job can't go on exactly from {self._resumed.path}, and auto_find_batch_size would now change its "
                "batch size. Create a new job with a smaller batch."
            )
        self._epoch, self._batch, self._epoch_has_begun = 0, 0, False
        self._read_ahead = self._saved_step = None
        self._held.start_over()

    def _do_what_is_due(self) -> None:
        trainer, control = self._trainer, self._trainer.control
        control.should_log = False  # the sum of the losses is gone
        if control.should_evaluate or control.should_save:
            loss = torch.zeros((), device=trainer.args.device)
            arguments = loss, None, trainer.model_wrapped, None, self._epoch, self._ignored_keys, time.time()
            self._stock["_maybe_log_save_evaluate"](*arguments)
            self._held.complete()

    def _go_to_epoch_of_stream(self) -> None:
        """Gives a dataset without a length its true epoch, since Trainer always resumes one in its first."""
        if set_epoch := getattr(self._loader, "set_epoch", None):
            self._patches.enter_context(replaced(self._loader, set_epoch=lambda _: set_epoch(self._epoch)))

    def _skip(self, skip_first_batches: Any, read_ahead: Callable[..., ReadAhead], loader: Any, _: int) -> Any:
        """Returns a resumed epoch's loader. Some can reach their position only by reading."""
        if not self._batch:
            return loader
        can_skip = order.is_set_at_the_start([loader]) and not (loader.num_workers or loader.batch_sampler is None)
        skipped = self._batch - 1 if can_skip else 0  # reading the last one again makes accelerate read ahead
        if skipped:
            loader = skip_first_batches(loader, skipped)
            getattr(loader, "set_epoch", do_nothing)(self._epoch)  # accelerate 1.12's copy would begin at epoch 0
        self._read_ahead, self._to_read_again = read_ahead(loader, skipped), self._batch - skipped
        return loader

    def _begin_epoch(self, *arguments: Any) -> Any:
        """Runs `on_epoch_begin`. In a resumed epoch its changes are undone, because the checkpoint already has them."""
        trainer, saved, self._saved = self._trainer, self._saved, None
        if self._is_over:
            return trainer.control
        is_resumed = saved and self._epoch_has_begun
        if not order.is_set_at_the_start([self._loader]):
            self._reads = Reads(self._script.attributes, saved["reads"] if saved and is_resumed else None)
        if is_resumed:
            go_back = hooks.settings_of([trainer.optimizer])
            repeating = order.repeating(self._loader, self._script, self._starts.get("hooks"))
            with self._weights.undoing_changes(trainer.model), repeating:
                trainer.control = self._stock["on_epoch_begin"](*arguments)
            go_back()
            if self._batch:
                self._rewound.enter_context(order.repeating(self._loader, self._script, self._starts.get("batches")))
            return trainer.control
        self._starts = {"hooks": order.read_start(self._loader, self._script), "workers": self._workers.read("train")}
        trainer.control = self._stock["on_epoch_begin"](*arguments)
        self._epoch_has_begun, self._starts["batches"] = True, order.read_start(self._loader, self._script)
        return trainer.control

    def _end_epoch(self, *arguments: Any) -> Any:
        if self._epoch_has_begun:
            self._trainer.control = self._stock["on_epoch_end"](*arguments)
            self._epoch, self._batch, self._epoch_has_begun = self._epoch + 1, 0, False
            self._read_ahead = None
        return self._trainer.control

    def _get_batch_samples(self, items: Iterator[Any], *arguments: Any, **keywords: Any) -> Any:
        """Returns a step's batches, and counts them."""
        if self._is_over:  # Trainer would take one more step after a checkpoint of its last
            return [], None
        items = self._reads.following(items) if self._reads else items
        with ExitStack() as first_step:
            if self._to_read_again and self._read_ahead:
                with self._rewound, self._read_ahead.following():
                    collections.deque(itertools.islice(items, self._to_read_again), maxlen=0)
                self._to_read_again = 0
            elif self._read_ahead is None:
                if not self._batch and hasattr(self._loader, "base_dataloader"):  # which starts only now
                    self._starts["batches"] = order.read_start(self._loader, self._script)
                self._read_ahead = ReadAhead(self._loader)
                first_step.enter_context(self._read_ahead.following())
                first_step.enter_context(self._rewound)  # still open if a subclass has resumed the loader by itself
            batches, tokens = self._stock["get_batch_samples"](items, *arguments, **keywords)
        self._batch += len(batches)
        return batches, tokens

    def _after_step_or_epoch(self, *arguments: Any, **keywords: Any) -> None:
        trainer = self._trainer
        self._stock["_maybe_log_save_evaluate"](*arguments, **keywords)
        self._held.complete()
        if self._epoch_has_begun and self._held.vote() and not trainer.control.should_training_stop:
            if self._saved_step != trainer.state.global_step:
                self._save_before_stopping()
            self._held.stop()

    def _save_before_stopping(self) -> None:
        with replaced(self._trainer.args, save_only_model=False, push_to_hub=False):
            self._save(self._trainer.model_wrapped, None, rotates=False)

    def _save(self, *arguments: Any, rotates: bool = True, **keywords: Any) -> None:
        """Saves a checkpoint with each rank's record, and deletes older ones only once it is complete."""
        trainer, step = self._trainer, self._trainer.state.global_step
        self._held.make_room(path := Path(trainer.args.output_dir, f"checkpoint-{step}").absolute())
        path.mkdir(parents=True, exist_ok=True)  # Trainer looks for it on each node, to name it as the best
        with replaced(trainer.args, **({"save_total_limit": None} if checkpoints.can_rotate(trainer) else {})):
            self._stock["_save_checkpoint"](*arguments, **keywords)
        if not trainer.args.save_only_model:
            place: dict[str, Any] = {
                "epoch": self._epoch,
                "batch": self._batch,
                "epoch_has_begun": self._epoch_has_begun,
            }
            place |= {"starts": self._starts, "order": order.read_order(self._loader)}
            place |= {"reads": self._reads and self._reads.export(), "workers": self._workers_to_resume_with()}
            control = {name: bool(value) for name, value in vars(trainer.control).items()} | {"should_save": False}
            ahead = self._read_ahead.batches if self._read_ahead else {}
            self._held.note(step, str(path), self._script, ahead, control=control, **place)
            self._saved_step = step
        if rotates and trainer.args.should_save and checkpoints.can_rotate(trainer):
            checkpoints.rotate(trainer)

    def _workers_to_resume_with(self) -> dict[str, Any]:
        """Returns the persistent workers' states. Those of an epoch that will be read again are from its start."""
        is_read_again = self._epoch_has_begun and not (has_length(self._loader) and self._batch >= len(self._loader))
        training = self._starts.get("workers", {}) if is_read_again else self._workers.read("train")
        return self._workers.read("eval") | training

    def _all_loaders(self) -> dict[str, Any]:
        evaluation = getattr(self._trainer, "_eval_dataloaders", {})
        loaders = {"train": self._loader} | {f"eval {name}": loader for name, loader in evaluation.items()}
        return {name: getattr(loader, "base_dataloader", loader) for name, loader in loaders.items()}

    @property
    def _loader(self) -> Any:
        return self._handler.train_dataloader
