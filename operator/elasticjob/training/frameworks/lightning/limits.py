"""What the adapter needs of Lightning, and the settings that it can't make exact."""

import dis
import inspect
import sys
from typing import Any

from elasticjob.training import callers
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import is_a, require
from elasticjob.training.storage.backends import is_url

_FIT_LOOP = (
    *("setup_data", "on_run_start", "on_advance_start", "on_advance_end", "on_run_end", "on_iteration_done", "done"),
    *("_combined_loader", "_data_fetcher", "epoch_progress"),
)
_EPOCH_LOOP = (
    *("reset", "advance", "on_advance_end", "done", "_should_accumulate", "_should_check_val_fx"),
    *("batch_progress", "scheduler_progress", "_batches_that_stepped", "_results", "_broadcast_sigterm_tensor"),
    *("automatic_optimization._make_closure", "automatic_optimization.optim_progress"),
    *("val_loop._combined_loader", "val_loop._results", "val_loop.batch_progress", "val_loop._data_source"),
    *(f"val_loop.{name}" for name in ("setup_data", "on_run_start", "on_run_end", "_on_evaluation_end")),
    *(f"val_loop.{name}" for name in ("_on_evaluation_model_train", "_module_mode", "_data_fetcher")),
)
_PRIVATE_NAMES = (
    *(f"fit_loop.{name}" for name in _FIT_LOOP),
    *(f"fit_loop.epoch_loop.{name}" for name in _EPOCH_LOOP),
    *("_logger_connector._callback_metrics", "_logger_connector._first_loop_iter"),
    *("_checkpoint_connector.dump_checkpoint", "_checkpoint_connector._loaded_checkpoint"),
    *("_checkpoint_connector.restore_training_state", "_signal_connector.register_signal_handlers"),
    "_run_sanity_check",
)
# They replace optimizers, schedulers or parameters as they go, or train by themselves.
_CALLBACKS = ("BaseFinetuning", "StochasticWeightAveraging", "ModelPruning", "BatchSizeFinder", "LearningRateFinder")
_COUNTS = ("step", "global_step", "epoch")  # which a script logs to keep its latest checkpoints


def check(trainer: Any, module: Any, package: str) -> None:
    """Raises `UnsupportedScript` for the problems that can be detected before the training is set up."""
    require(trainer, _PRIVATE_NAMES, f"{package} {sys.modules[package].__version__}")
    strategy, module = trainer.strategy, getattr(module, "_orig_mod", module)
    is_plain_ddp = is_a(strategy, "DDPStrategy") and not is_a(strategy, "DeepSpeedStrategy", "XLAStrategy")
    is_plain_ddp = is_plain_ddp and strategy._start_method == "popen" and not strategy._ddp_comm_state
    if not (is_plain_ddp or is_a(strategy, "FSDPStrategy")):
        raise UnsupportedScript(
            f"The strategy ({type(strategy).__name__}) is neither FSDP nor plain DDP, one process to a rank",
            'Use strategy="ddp"',
        )
    causes = {
        "FSDP's device_mesh fixes the number of nodes": getattr(strategy, "kwargs", {}).get("device_mesh"),
        "With manual optimization, a step can't be split into passes": not module.automatic_optimization,
        "training_step reads its own batches": "dataloader_iter" in inspect.signature(module.training_step).parameters,
        "Each node would read a val_check_interval in time from its own clock": getattr(
            trainer, "_val_check_time_interval", None
        ),
        "reload_dataloaders_every_n_epochs changes the data": trainer.reload_dataloaders_every_n_epochs,
        f"{type(strategy.checkpoint_io).__name__} does not tell when a checkpoint is complete": (
            type(strategy.checkpoint_io).__name__ != "TorchCheckpointIO"
        ),
    }
    for cause in filter(causes.get, causes):
        raise UnsupportedScript(cause)


def deciding_values(trainer: Any) -> set[str]:
    """Returns the names that a scheduler or early stopping monitors."""
    monitors = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
    return monitors | {callback.monitor for callback in trainer.early_stopping_callbacks}


def check_monitors(trainer: Any) -> None:
    """Raises `UnsupportedScript` if a scheduler, an early stop or a checkpoint monitors what depends on the size."""
    monitors, batches = deciding_values(trainer), trainer.fit_loop.epoch_loop
    choosing = (callback for callback in trainer.checkpoint_callbacks if getattr(callback, "save_top_k", 0) > 0)
    of_checkpoints = {getattr(callback, "monitor", None) for callback in choosing} - {None, *_COUNTS}
    for results in (batches._results, batches.val_loop._results) if monitors or of_checkpoints else ():
        for result in results.values():
            meta = result.meta
            names = {meta.name, f"{meta.name}_step", f"{meta.name}_epoch"}
            for name in of_checkpoints & names if results.training else ():
                cause = f"The best checkpoint is chosen by {name}, which is logged in training"
                raise UnsupportedScript(cause, "Monitor a validation metric")
            for name in monitors & names:
                if results.training:
                    cause = f"A scheduler or an early stop monitors {name}, which is logged in training"
                    raise UnsupportedScript(cause, "Monitor a validation metric")
                if result.is_tensor and not meta.sync.should and meta.fx == "validation_step":
                    cause = f"A scheduler or an early stop monitors {name}, which covers only one rank's samples"
                    raise UnsupportedScript(cause, "Log it with sync_dist=True")


def reads_batches(trainer: Any, name: str) -> bool:
    """Whether one of the script's hooks of that name uses the batch or its outputs, which differ by rank."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        hook = inspect.unwrap(getattr(type(owner), name))
        if not callers.is_framework(hook.__module__):
            names = list(inspect.signature(hook).parameters)
            own = names[1 if owner is trainer.lightning_module else 3 :]
            given = {*(own[: 2 if name.endswith("end") else 1] or names[-1:])}  # or else `*args`
            loads = (step for step in dis.get_instructions(hook) if "LOAD_FAST" in step.opname or "CELL" in step.opname)
            if any(given & {*(step.argval if isinstance(step.argval, tuple) else [step.argval])} for step in loads):
                return True
    return False


def check_callbacks(trainer: Any) -> None:
    """Raises `UnsupportedScript` for an unsupported callback.

    Call it after the setup, where the module may add some.
    """
    for callback in trainer.callbacks:
        name = type(callback).__name__
        if is_url(folder := getattr(callback, "dirpath", None) or ""):
            raise UnsupportedScript(f"The checkpoints go to the URL {folder}", "Use a folder that all nodes share")
        if is_a(callback, *_CALLBACKS):
            raise UnsupportedScript(f"A node that joins later could not repeat what the callback {name} has done")
