"""Saves and loads Trainer's own checkpoints."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate.utils import DistributedType

from elasticjob.training.compat import functions
from elasticjob.training.errors import CannotResume
from elasticjob.training.frameworks import call_site, loading
from elasticjob.training.frameworks.checkpoints import FrameworkCheckpoints
from elasticjob.training.frameworks.origin import fingerprint
from elasticjob.training.frameworks.patches import do_nothing, replaced
from elasticjob.training.frameworks.recorded import Training
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.trainer.loop import Loop
from elasticjob.training.frameworks.virtual import identity, rng
from elasticjob.training.frameworks.virtual.loader import FullSizeLoader
from elasticjob.training.groups import messages
from elasticjob.training.model_state import generators
from elasticjob.training.model_state.replica import VIRTUAL_RANKS, Replica, Tree
from elasticjob.training.settings import values

TRAINER_STATE, ADDED, _CARRIED = "trainer_state.json", "elasticjob.json", "elasticjob.pt"
_ALONE = {"num_processes": 1, "process_index": 0, "local_process_index": 0, "distributed_type": DistributedType.NO}
_WRITE_ERROR = re.compile(r"os error \d+|inline_container\.cc")  # in the words of safetensors and of torch
_DEFINE_THE_RUN = (
    *("optim", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "max_grad_norm"),
    *("label_smoothing_factor", "neftune_noise_alpha", "seed", "data_seed", "dataloader_drop_last"),
)


class TrainerCheckpoints(FrameworkCheckpoints):
    """Saves and loads with Trainer's own methods, and adds one file to each checkpoint."""

    def __init__(
        self, trainer: Any, loop: Loop, loader: FullSizeLoader, training: Training, resume_from: str | None
    ) -> None:
        self._trainer, self._loop, self._loader = trainer, loop, loader
        self._save_with_trainer = trainer._save_checkpoint
        super().__init__(trainer.args.output_dir, loader.settings, training)
        self.ask_for(resume_from)
        self.has_failed = False  # to write the checkpoint that the script last asked for

    def move_to(self, output: str) -> None:
        super().move_to(output)
        self._trainer.args.output_dir = output

    def save_together(self) -> None:
        """Saves a checkpoint that the script has asked for. All ranks take part, and then call `complete_together`."""
        trainer, step = self._trainer, self._loop.state.global_step
        path, errors = Path(self.output, f"checkpoint-{step}").absolute(), list[Exception]()
        with self._collecting_write_errors(errors):
            if trainer.is_world_process_zero():
                self.make_room(path)
        dist.barrier()
        with self._collecting_write_errors(errors):
            self._write_into(self.output, step, is_pending=False)
        problem = max(messages.gather(str(getattr(errors[0], "strerror", None) or errors[0])[:200] if errors else ""))
        self.has_failed = bool(problem)
        if not (self.has_failed or trainer.args.save_only_model):
            with self._collecting_write_errors(errors):
                self.note_together(step, path)
        if trainer.is_world_process_zero():
            if self.has_failed:
                self.health.note_failure(OSError(problem))
                self.shared.remove(str(path))
            elif not errors:
                self.health.note_saved(self.health.saved_step)
                if trainer.args.push_to_hub:
                    trainer._push_from_checkpoint(str(path))
                if trainer.args.save_only_model:
                    self.note_weights(step)
                rotate(trainer)
        dist.barrier()  # callbacks may look for it

    def save_before_restart(self, step: int) -> None:
        path = self._folder_of_our_own(step) / f"checkpoint-{step}"
        if self._trainer.is_world_process_zero():
            self.make_room(path)
        dist.barrier()
        self._write_into(str(path.parent), step, is_pending=True)
        dist.barrier()
        self.note_together(step, path)
        self.complete_together()

    def save_last_step(self, replica: Replica) -> None:
        super().save_last_step(replica)
        trainer, best = self._trainer, self._loop.state.best_model_checkpoint
        if best and trainer.args.save_total_limit == 1 and trainer.is_world_process_zero():
            with suppress(OSError):  # Trainer deletes all but the best as it finishes
                self.keep_a_copy(Path(self.output, f"checkpoint-{replica.step}").absolute())

    def restore(self, replica: Replica, after: int, has_stepped: bool) -> tuple[str, bool] | None:
        """Loads the job's own newest checkpoint or, failing that, the one that the script asks to resume from."""
        if (found := super().restore(replica, after, has_stepped)) or after >= 0 or not (asked := self._request.path):
            return found
        replica.begin_change()
        replica.step = self._load_into_framework(Path(asked), is_own=False)
        replica.positions = self._rng_states_in(Path(asked))
        return asked, True

    def _rng_states_in(self, path: Path) -> Tree:
        """Returns the positions for a checkpoint that stock Trainer has written at the full size, or else none."""
        size, entries = self._sizes["ranks"], []
        if (path / ADDED).exists() or not (path / f"rng_state_{size - 1}.pth").exists():
            return {}
        for rank in range(size):
            with generators.kept(), identity.in_accelerate(process_index=rank, num_processes=size):
                self._trainer._load_rng_state(str(path))
                entries.append(rng.read())
        return {VIRTUAL_RANKS: entries}

    def _begin_elsewhere(self, path: str | None) -> None:
        self.ask_for(path)

    def _save_alone(self, step: int, is_last: bool) -> Path:
        self._trainer.state = self._loop.state
        path = Path(self.output if is_last else self._folder_of_our_own(step), f"checkpoint-{step}").absolute()
        self.make_room(path)
        with (
            identity.in_accelerate(**_ALONE),
            # It would reset this rank's count to an int, which Trainer then gathers with the others' floats.
            replaced(self._trainer, store_flos=do_nothing),
        ):
            try:
                self._write_into(str(path.parent), step, is_pending=True)
            except BaseException as error:
                self.shared.remove(str(path))
                if isinstance(error, OSError) or not _is_write_error(error):
                    raise
                raise OSError(error) from None
        return path

    def _folder_of_our_own(self, step: int) -> Path:
        return Path(self.own_location(step, "alone", Path(self.output).absolute().name))  # a model card gets that name

    def _write_into(self, folder: str, step: int, is_pending: bool) -> None:
        """Writes with Trainer's own method. With `is_pending`, the script has not asked for this checkpoint."""
        trainer, state, path = self._trainer, self._loop.state, Path(folder, f"checkpoint-{step}")
        best = state.best_model_checkpoint
        with suppress(OSError):  # Trainer looks for it on each node, to name it as the best
            path.mkdir(parents=True, exist_ok=True)
        options = {"output_dir": folder, "save_total_limit": None, "push_to_hub": False, "save_on_each_node": False}
        with replaced(trainer.args, **options, save_only_model=trainer.args.save_only_model and not is_pending):
            self._save_with_trainer(trainer.model_wrapped, None)
        if is_pending:
            state.best_model_checkpoint = best
        if trainer.is_world_process_zero():
            state.save_to_json(path / TRAINER_STATE)
            own = self._loop.own()
            own["control"]["should_save"] &= is_pending
            (path / ADDED).write_text(json.dumps(self.wrap(own), default=float))
            if tensors := self.carried_tensors():
                torch.save(tensors, path / _CARRIED)
            if (path / "training_args.bin").exists():
                torch.save(trainer.args, path / "training_args.bin")  # with the script's own values

    @contextmanager
    def _collecting_write_errors(self, errors: list[Exception]) -> Iterator[None]:
        """Lets training go on without a checkpoint that can't be written, if the result does not depend on it.

        A rank that fails must still come to the barrier that follows Trainer's `save_model`. A subclass may have more.
        """
        trainer, state = self._trainer, self._loop.state
        is_needed = (
            state.global_step in (state.best_global_step, state.max_steps) or trainer.control.should_training_stop
        )
        if is_needed or self.is_sharded or type(trainer)._save_checkpoint is not transformers.Trainer._save_checkpoint:
            yield
            return

        @contextmanager
        def collecting() -> Iterator[None]:
            try:
                yield
            except Exception as error:
                if not _is_write_error(error):
                    raise
                errors.append(error)

        with collecting(), replaced(trainer, save_model=collecting()(trainer.save_model)):
            yield

    def _load_into_framework(self, path: Path, is_own: bool = True) -> int:
        trainer, loop = self._trainer, self._loop
        added = self.unwrap(json.loads((path / ADDED).read_text()), path) if (path / ADDED).exists() else None
        if self.is_sharded:
            self._load_shards(path)
        else:
            load_weights(trainer, path)
            with identity.in_accelerate(**_ALONE):  # among several ranks, 4.57 asks for a device that torch lacks
                trainer._load_optimizer_and_scheduler(str(path))
        trainer._load_scaler(str(path))
        loop.adopt(transformers.TrainerState.load_from_json(path / TRAINER_STATE))
        step: int = loop.state.global_step
        if added and is_own:
            loop.load_own(added)
            load_carried(loop.script, path)
            return step
        if trainer.args.restore_callback_states_from_checkpoint:
            loop.restore_callbacks()
        # Take only the position from another job's checkpoint. That job may have had fewer steps, or other settings.
        trainer._globalstep_last_logged = trainer._initial_global_step = step
        if added:
            vars(loop.position).update(added["position"])
            self._loader.seed = added["seed"]
        else:
            accumulation = trainer.args.gradient_accumulation_steps
            loop.position.epoch, steps = divmod(step, -(-loop.epoch_batches // accumulation))
            loop.position.batch = steps * accumulation
        return step

    def _load_shards(self, path: Path) -> None:
        """Loads an FSDP checkpoint.

        It first creates the optimizer's state, since accelerate may load only what exists.
        """
        trainer = self._trainer
        if (path / "scheduler.pt").exists():
            functions.create_optimizer_state(trainer.optimizer.optimizer)
        trainer._load_from_checkpoint(str(path), trainer.model_wrapped)
        trainer._load_optimizer_and_scheduler(str(path))


def training_of(trainer: Any) -> Training:
    """Describes the Trainer's next call of `train()`."""
    args = trainer.args
    known = values.of_data(trainer.train_dataset, args.per_device_train_batch_size)
    known["gradient_accumulation_steps"] = values.Setting(args.gradient_accumulation_steps)
    known |= values.of_values({"weight_decay": float(args.weight_decay)})
    known |= values.varying(values.of_values({name: getattr(args, name, None) for name in _DEFINE_THE_RUN}))

    def settings_so_far() -> values.Settings:
        """Leaves out a schedule that Trainer has made from its arguments, since it follows a new number of steps."""
        is_its_own = getattr(trainer, "_created_lr_scheduler", False)
        return values.of_optimizers([trainer.optimizer], [] if is_its_own else [trainer.lr_scheduler]) | known

    return Training(
        site=call_site.describe(args=args, config=getattr(trainer.model, "config", None)),
        length=f"{args.max_steps} steps, {args.num_train_epochs} epochs",
        weights=fingerprint(trainer.model),
        model=lambda: trainer.model,
        best=lambda: [trainer.state.best_model_checkpoint],
        settings=settings_so_far,
    )


def load_weights(trainer: Any, path: Path) -> None:
    """Loads a checkpoint's weights. Trainer would leave out those that a model saves under other names, and go on."""
    model, results = getattr(trainer.model, "_orig_mod", trainer.model), list[Any]()
    with replaced(trainer, model=model, _issue_warnings_after_load=results.append):
        trainer._load_from_checkpoint(str(path))  # sentence-transformers' takes no model
    if unknown := [name for result in results for name in result.unexpected_keys]:
        if not isinstance(model, transformers.PreTrainedModel):
            raise ValueError(f"{path} has weights that the model lacks, such as {unknown[0]}.")
        saved = type(model).from_pretrained(path, config=model.config, dtype=model.dtype)
        model.load_state_dict(saved.state_dict())


def load_carried(script: ScriptState, path: Path) -> None:
    """Loads the tensors outside the model that training had changed, if there were any."""
    if (path / _CARRIED).exists():
        script.carried.load_state_dict(torch.load(path / _CARRIED, map_location="cpu", weights_only=True))


def can_rotate(trainer: Any) -> bool:
    """Whether this release of transformers has a function that `rotate` knows."""
    return hasattr(transformers.trainer, "rotate_checkpoints") or hasattr(trainer, "_rotate_checkpoints")


def rotate(trainer: Any) -> None:
    """Deletes the checkpoints beyond the script's `save_total_limit`."""
    output, best, limit = trainer.args.output_dir, trainer.state.best_model_checkpoint, trainer.args.save_total_limit
    if function := getattr(transformers.trainer, "rotate_checkpoints", None):
        function(output_dir=output, save_total_limit=limit, best_model_checkpoint=best, use_mtime=True)
    else:
        trainer._rotate_checkpoints(use_mtime=True, output_dir=output)


def asked_for(trainer: Any, resume_from_checkpoint: Any) -> Any:
    """Returns the checkpoint that the script asks for, or None.

    As under stock torchrun, a new job fails if it asks for the latest and there is none. One that has trained may have
    pruned that, or have it on another node.
    """
    if resume_from_checkpoint is not True:
        return resume_from_checkpoint or None
    folder = Path(trainer.args.output_dir).absolute()
    latest = transformers.trainer_utils.get_last_checkpoint(folder) if folder.is_dir() else None
    if not (latest or loading.steps_taken):
        raise ValueError(f"resume_from_checkpoint is True, but {folder} has no checkpoint.")
    return latest


def require_best(trainer: Any) -> None:
    """Raises if the best checkpoint has been lost with its node. Trainer would only warn, and keep the last weights."""
    best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
    if best and trainer.is_world_process_zero() and not Path(best, TRAINER_STATE).exists():
        raise CannotResume(f"The best checkpoint, {best}, is gone. The last weights would be exported in its place.")


def _is_write_error(error: BaseException) -> bool:
    return isinstance(error, OSError) or bool(_WRITE_ERROR.search(str(error)))
