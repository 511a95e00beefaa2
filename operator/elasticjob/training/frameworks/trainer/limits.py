"""What the adapter needs of transformers, and the settings that it can't make exact."""

from typing import Any

import transformers

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import accelerate, patches

_PRIVATE_NAMES = (
    *("_inner_training_loop", "_maybe_log_save_evaluate", "_evaluate", "get_test_dataloader"),
    *("_save_checkpoint", "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"),
    *(
        "_load_rng_state",
        "_issue_warnings_after_load",
        "_push_from_checkpoint",
        "_created_lr_scheduler",
        "state.best_global_step",
    ),
)


def check(trainer: Any, trial: Any, full_size: int) -> None:
    """Raises `UnsupportedScript` for the problems that can be detected before the training is set up."""
    release, args = f"transformers {transformers.__version__}", trainer.args
    patches.require(trainer, _PRIVATE_NAMES, release)
    patches.require(
        transformers, ["trainer.skip_first_batches", "trainer.unwrap_model", "trainer.EvalLoopContainer"], release
    )
    if not hasattr(transformers.trainer, "rotate_checkpoints"):
        patches.require(trainer, ["_rotate_checkpoints"], release)
    accelerate.require_names()
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    causes = {
        "DeepSpeed shards the state": trainer.is_deepspeed_enabled,
        "XLA's FSDP shards the state": trainer.is_fsdp_xla_enabled,
        "The model is split between ranks": parallelism and parallelism.total_size > parallelism.dp_replicate_size,
        "auto_find_batch_size would let each node choose its own batch": args.auto_find_batch_size,
        "The script has a training loop of its own, in place of Trainer's": _has_own_loop(trainer),
        "A hyperparameter search is many trainings": trial is not None,
        f"The optimizer {args.optim.value} steps in the backward pass": "lomo" in args.optim
        or "layerwise" in args.optim,
    }
    for cause in filter(causes.get, causes):
        raise UnsupportedScript(cause)
    if args.world_size != full_size:
        raise UnsupportedScript("Trainer has found no accelerator, and would train alone", "Pass use_cpu=True")


def _has_own_loop(trainer: Any) -> bool:
    """Whether a subclass has overridden Trainer's loop, or a package has patched it."""
    methods = [getattr(trainer, name) for name in ("_inner_training_loop", "_run_epoch") if hasattr(trainer, name)]
    files = {getattr(getattr(method, "__code__", None), "co_filename", None) for method in methods}
    return files != {transformers.trainer.__file__}
