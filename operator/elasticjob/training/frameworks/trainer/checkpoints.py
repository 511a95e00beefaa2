"""Saves and loads Trainer's own checkpoints. Each is written in a hidden folder, and moved once it is complete."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from elasticjob.training.compat import functions
from elasticjob.training.frameworks import call_site, settings
from elasticjob.training.frameworks.batches import FullSizeLoader
from elasticjob.training.frameworks.checkpoints import FrameworkCheckpoints, Training
from elasticjob.training.frameworks.origin import fingerprint
from elasticjob.training.frameworks.patches import replaced
from elasticjob.training.frameworks.trainer.loop import Loop
from elasticjob.training.model_state.replica import Replica

TRAINER_STATE, ADDED = "trainer_state.json", "elasticjob.json"
_ALONE = {"num_processes": 1, "process_index": 0, "local_process_index": 0, "distributed_type": DistributedType.NO}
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

    def move_to(self, output: str) -> None:
        super().move_to(output)
        self._trainer.args.output_dir = output

    def save_together(self) -> None:
        """Saves a checkpoint that the script has asked for. All ranks take part."""
        trainer, step = self._trainer, self._loop.state.global_step
        path = Path(self.output, f"checkpoint-{step}")
        # A suspension may have saved this step whole, and its pointer must stay true.
        is_whole = not trainer.args.save_only_model or step in dict(self.folder.checkpoints())
        with replaced(trainer.args, save_only_model=not is_whole, save_on_each_node=False):  # the folder is shared
            written = self._write_hidden(step, "together", best_if_now=str(path))
        dist.barrier()
        if trainer.is_world_process_zero():
            self.origin.note_own(str(path), self._model)  # first, since the script could find it under that name
            _publish(written, path)
            if is_whole:
                self.note(step, path)
            if trainer.args.push_to_hub:
                trainer._push_from_checkpoint(str(path))
            rotate(trainer)
        dist.barrier()  # callbacks may look for it

    def save_before_restart(self, step: int) -> None:
        trainer = self._trainer
        with replaced(trainer.args, save_only_model=False, save_on_each_node=False):
            written = self._write_hidden(step, "alone", best_if_now=trainer.state.best_model_checkpoint)
        dist.barrier()
        if trainer.is_world_process_zero():
            self.origin.note_own(str(written), self._model)
            self.note(step, written)
        dist.barrier()

    def restore(self, replica: Replica, after: int) -> tuple[str, bool] | None:
        """Loads the job's own newest checkpoint or, failing that, the one that the script asks to resume from."""
        if (found := super().restore(replica, after)) or after >= 0 or not (asked := self._request.path):
            return found
        replica.begin_change()
        replica.step = self._load_into_framework(Path(asked), is_own=False)
        return asked, True

    def _begin_elsewhere(self, path: str | None) -> None:
        self.ask_for(path)

    def _save_alone(self, step: int, is_suspended: bool) -> Path:
        trainer = self._trainer
        trainer.state = self._loop.state
        with (
            replaced(PartialState(), **_ALONE),
            replaced(AcceleratorState(), **_ALONE),
            replaced(trainer.args, save_only_model=False),
        ):
            written = self._write_hidden(step, "alone", best_if_now=trainer.state.best_model_checkpoint)
        return _publish(written, Path(self.output, written.name)) if is_suspended else written

    def _write_hidden(self, step: int, purpose: str, best_if_now: str | None) -> Path:
        trainer, state = self._trainer, self._loop.state
        hidden = self.own_folder(step, purpose) / self.shared_folder.name  # a model card is named after its folder
        path = hidden / f"checkpoint-{step}"
        path.mkdir(parents=True, exist_ok=True)
        with replaced(trainer.args, output_dir=str(hidden), save_total_limit=None, push_to_hub=False):
            self._save_with_trainer(trainer.model_wrapped, None)
        if state.best_model_checkpoint == str(path):
            state.best_model_checkpoint = best_if_now
        if trainer.args.should_save:
            state.save_to_json(path / TRAINER_STATE)
            own = self._loop.own()
            own["control"]["should_save"] &= purpose == "alone"
            (path / ADDED).write_text(json.dumps(self.wrap(own), default=float))
            if (path / "training_args.bin").exists():
                torch.save(trainer.args, path / "training_args.bin")  # with the true output_dir
        return path

    def _load_into_framework(self, path: Path, is_own: bool = True) -> int:
        trainer, loop = self._trainer, self._loop
        added = self.unwrap(json.loads((path / ADDED).read_text()), path) if (path / ADDED).exists() else None
        if self.is_sharded:
            self._load_shards(path)
        else:
            load_weights(trainer, path)
            with replaced(PartialState(), **_ALONE):  # among several ranks, 4.57 asks for a device that torch lacks
                trainer._load_optimizer_and_scheduler(str(path))
        trainer._load_scaler(str(path))
        loop.adopt(transformers.TrainerState.load_from_json(path / TRAINER_STATE))
        step: int = loop.state.global_step
        if added and is_own:
            loop.load_own(added)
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
    known = settings.of_data(trainer.train_dataset, args.per_device_train_batch_size)
    known["gradient_accumulation_steps"] = settings.Setting(args.gradient_accumulation_steps)
    known |= settings.of_values({"weight_decay": float(args.weight_decay)})
    known |= settings.varying(settings.of_values({name: getattr(args, name, None) for name in _DEFINE_THE_RUN}))

    def settings_so_far() -> settings.Settings:
        """Leaves out a schedule that Trainer has made from its arguments, since it follows a new number of steps."""
        is_its_own = getattr(trainer, "_created_lr_scheduler", False)
        return settings.of_optimizers([trainer.optimizer], [] if is_its_own else [trainer.lr_scheduler]) | known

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
    with replaced(trainer, _issue_warnings_after_load=results.append):
        trainer._load_from_checkpoint(str(path), model)
    if unknown := [name for result in results for name in result.unexpected_keys]:
        if not isinstance(model, transformers.PreTrainedModel):
            raise ValueError(f"{path} has weights that the model lacks, such as {unknown[0]}.")
        saved = type(model).from_pretrained(path, config=model.config, dtype=model.dtype)
        model.load_state_dict(saved.state_dict())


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


def _publish(written: Path, path: Path) -> Path:
    """Moves a checkpoint to its place, with any file that a subclass has written beside it."""
    if path.exists():  # the step is saved a second time
        shutil.rmtree(old := written.with_suffix(".old"), ignore_errors=True)
        path.rename(old)
    written.rename(path)
    for file in filter(Path.is_file, written.parent.iterdir()):
        file.replace(path.with_name(file.name))
    shutil.rmtree(written.parents[1], ignore_errors=True)
    return path
