"""Saves and loads Lightning's own checkpoints."""

import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from elasticjob.training import callers
from elasticjob.training.errors import CannotResume, UnsupportedScript
from elasticjob.training.frameworks import call_site, ranks
from elasticjob.training.frameworks.checkpoints import FrameworkCheckpoints
from elasticjob.training.frameworks.lightning import results
from elasticjob.training.frameworks.lightning.loop import Loop
from elasticjob.training.frameworks.origin import fingerprint
from elasticjob.training.frameworks.patches import replaced
from elasticjob.training.frameworks.recorded import Training
from elasticjob.training.settings import values
from elasticjob.training.storage import archives
from elasticjob.training.storage.backends import renaming

ADDED = "elasticjob"  # the key in a checkpoint
_DEFINE_THE_RUN = ("gradient_clip_val", "gradient_clip_algorithm", "limit_train_batches")


class LightningCheckpoints(FrameworkCheckpoints):
    """Saves and loads with Lightning's own methods, and adds one key to each checkpoint."""

    def __init__(self, trainer: Any, loop: Loop, output: str, sizes: dict[str, int], training: Training) -> None:
        super().__init__(output, sizes, training)
        self._trainer, self._loop = trainer, loop
        self._save_with_strategy = trainer.strategy.save_checkpoint
        self.saves = 0  # how many the script has asked for; the same on every rank
        # The loop at the last commit. Callbacks save halfway through their work, which a resumed job repeats.
        self.committed_loop: Callable[[], dict[str, Any]] = loop.state_dict

    def save_together(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Replaces the strategy's `save_checkpoint`, and adds the loop's state to the checkpoint."""
        self.saves += 1
        written = self._loop.written | {str(filepath): (self._trainer.global_step, ranks.current_round())}
        named = _named(self._trainer, "best_model_path") + _named(self._trainer, "last_model_path")
        self._loop.written = {path: when for path, when in written.items() if path in named}
        if self._trainer.is_global_zero or self.is_sharded:
            self._save(checkpoint, self.committed_loop(), Path(filepath))

    def save_before_restart(self, step: int) -> None:
        checkpoint = self._trainer._checkpoint_connector.dump_checkpoint(False)
        self._save(checkpoint, self._loop.state_dict(), self._own_file(step))

    def replace_lost_files(self) -> None:
        """Restores the best and the last checkpoints that were lost with their node before they were uploaded.

        That is possible only for the last step, so it raises for an earlier best one. The job would otherwise succeed
        without it, or with an older file of the same name.
        """
        if not (self.bucket and self._trainer.is_global_zero) or self.is_sharded:
            return
        for name, (step, written_in) in self._loop.written.items():
            path = Path(name)
            if written_in == ranks.current_round() or (path.exists() and _step_of(path) >= step):
                continue
            if step == self._trainer.global_step and (record := self._record_of(step)):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.location_of(record.path), path)
            elif name in _named(self._trainer, "best_model_path"):
                raise CannotResume(f"The best checkpoint, {path} of step {step}, was lost before it was uploaded.")

    @contextmanager
    def replacing_this_steps_files(self) -> Iterator[None]:
        """Makes callbacks overwrite this step's checkpoint from an interrupted round, not add a second file."""

        def is_taken(exists: Callable[[str, Any], bool], path: str, trainer: Any) -> bool:
            if not exists(path, trainer):
                return False
            try:
                saved = _read(Path(path), mmap=True) if trainer.is_global_zero else {}
                is_this_steps = ADDED in saved and saved["global_step"] == trainer.global_step
            except (OSError, RuntimeError):  # the job may have been killed as it wrote that
                is_this_steps = self.origin.has_written(path)
            return not trainer.strategy.reduce_boolean_decision(is_this_steps, all=False)

        with ExitStack() as stack:
            for callback in self._trainer.checkpoint_callbacks:
                if exists := getattr(callback, "file_exists", None):
                    stack.enter_context(replaced(callback, file_exists=functools.partial(is_taken, exists)))
            yield

    def resume_as_the_script_asks(self, checkpoint: dict[str, Any], path: Path) -> None:
        """Sets the loop's position from the script's `ckpt_path`, which Lightning has loaded in every process."""
        self.ask_for(path)
        if ADDED in checkpoint:
            self._loop.take_place(self.unwrap(checkpoint[ADDED], path))
        else:
            self._loop.infer_place()

    def _save(self, checkpoint: dict[str, Any], loop: dict[str, Any], path: Path) -> None:
        step = checkpoint["global_step"]  # the FSDP strategy empties the dictionary
        can_resume = "optimizer_states" in checkpoint and loop["step"] == step
        checkpoint = checkpoint | (self._added(loop) if can_resume else {})
        if self._trainer.is_global_zero:  # also with weights alone, which the script could load by itself
            self.make_room(path.absolute())
        if self.is_sharded:
            dist.barrier()
            self._save_with_strategy(checkpoint, path)
            dist.barrier()
        else:
            _save_whole(checkpoint, path)
        if can_resume:
            self.note_together(step, path)
            self.complete(ranks.in_the_round if self.is_sharded else ranks.alone, is_in_parts=self.is_sharded)
        elif self._trainer.is_global_zero:
            self.note_weights(step)

    def _added(self, loop: dict[str, Any]) -> dict[str, Any]:
        added = self.wrap(loop | {"metrics": loop["metrics"] | results.so_far(self._trainer)})
        if tensors := self.carried_tensors():
            added["loop"]["carried"] = tensors
        return {ADDED: added}

    def _begin_elsewhere(self, path: str | None) -> None:
        raise UnsupportedScript(f"The script has resumed from {self._request.path}, whose steps may not be exact")

    def _save_alone(self, step: int, is_last: bool) -> Path:
        trainer = self._trainer
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False) | self._added(self._loop.state_dict())
        folder = getattr(trainer.checkpoint_callback, "dirpath", self.output)
        self.make_room(path := Path(folder, "suspended.ckpt").absolute() if is_last else self._own_file(step))
        return _save_whole(checkpoint, path)

    def _own_file(self, step: int) -> Path:
        return Path(self.own_location(step, "alone", "leaving.ckpt"))

    def _load_into_framework(self, path: Path) -> int:
        connector = self._trainer._checkpoint_connector
        checkpoint = connector._loaded_checkpoint = self._load_shards(path) if self.is_sharded else _read(path)
        loop = self.unwrap(checkpoint[ADDED], path)
        try:
            connector.restore_model()
            for callback in self._trainer.callbacks:
                callback.on_load_checkpoint(self._trainer, self._trainer.lightning_module, checkpoint)
            connector.restore_precision_plugin_state()
            connector.restore_optimizers_and_schedulers()
        finally:
            connector._loaded_checkpoint = {}
        self._loop.load_state_dict(loop)
        return int(checkpoint["global_step"])

    def _load_shards(self, path: Path) -> dict[str, Any]:
        """Loads the model and the optimizers through the strategy, and returns the rest of the checkpoint."""
        with replaced(torch, load=functools.partial(load_any_class, torch.load)):
            return dict(self._trainer.strategy.load_checkpoint(path))


def output_of(trainer: Any) -> str:
    """Returns the script's output folder. Call it before the setup, which gives a callback a new one at each start."""
    chosen = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
    chosen += [logger.save_dir for logger in trainer.loggers[:1]]
    return str(next(filter(None, chosen), trainer.default_root_dir))


def training_of(trainer: Any, model: Any) -> Training:
    """Describes the Trainer's next call of `fit()`."""
    length = f"{trainer.max_steps} steps, {trainer.max_epochs or -1} epochs"  # as `fit` fills it in

    def more_outputs() -> list[str]:
        """Leaves out a root that is only the working directory, unless the checkpoints are in that."""
        root = Path(trainer.default_root_dir).absolute()
        folders = [callback.dirpath for callback in trainer.checkpoint_callbacks if getattr(callback, "dirpath", None)]
        is_used = root != Path.cwd() or any(Path(folder).absolute().is_relative_to(root) for folder in folders)
        return [*folders, *([str(root)] if is_used else [])]

    declared = {name: getattr(trainer, name) for name in _DEFINE_THE_RUN}
    declared["the seed"] = int(os.environ.get("PL_GLOBAL_SEED", 0))
    known = values.varying(values.of_values(declared))
    known["accumulate_grad_batches"] = values.Setting(trainer.accumulate_grad_batches)
    best = functools.partial(_named, trainer, "best_model_path")
    site = call_site.describe(hparams=getattr(model, "_hparams", None))
    return Training(
        site, length, fingerprint(model), lambda: model, best, lambda: _settings_of(trainer) | known, more_outputs
    )


def _named(trainer: Any, attribute: str) -> list[str | None]:
    return [getattr(callback, attribute, None) for callback in trainer.checkpoint_callbacks]


def _step_of(path: Path) -> int:
    return int(_read(path, mmap=True).get("global_step", sys.maxsize))  # a callback may have stripped it


def _settings_of(trainer: Any) -> values.Settings:
    """Returns the rates and the sizes of the data."""
    found = values.of_optimizers(trainer.optimizers, (config.scheduler for config in trainer.lr_scheduler_configs))
    for number, loader in enumerate(getattr(trainer.fit_loop._combined_loader, "flattened", ())):
        size = getattr(loader, "batch_size", None) or getattr(
            getattr(loader, "batch_sampler", None), "batch_size", None
        )
        found |= values.of_data(getattr(loader, "dataset", None), size, number)
    return values.varying(found) if trainer.reload_dataloaders_every_n_epochs or loads_a_state(trainer) else found


def loads_a_state(trainer: Any) -> bool:
    """Whether the script has hooks that load a state, so that it may rightly resume with other rates or data."""
    owners = [trainer.lightning_module, *filter(None, [trainer.datamodule]), *trainer.callbacks]
    hooks = [getattr(owner, name, None) for owner in owners for name in ("on_load_checkpoint", "load_state_dict")]
    return any(hook and not callers.is_framework(hook.__module__) for hook in hooks)


def load_any_class(load: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls `torch.load` for one of the job's own checkpoints, whose hyperparameters may be of any class."""
    return load(*arguments, **keywords | {"weights_only": False})


def _read(path: Path, mmap: bool = False) -> dict[str, Any]:
    """Loads a checkpoint without `weights_only`, because the script's hyperparameters may be of any class."""
    return dict(
        torch.load(path / "meta.pt" if path.is_dir() else path, map_location="cpu", weights_only=False, mmap=mmap)
    )


def _save_whole(checkpoint: dict[str, Any], path: Path) -> Path:
    """Writes a checkpoint atomically. Lightning would write to the temporary folder, and copy across file systems."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with renaming(path.with_name(f".{path.name}.partial"), path) as file:
        archives.save(checkpoint, file)
    return path
