"""Lets a script that uses LightningCLI start again. It would refuse the `config.yaml` of the job's own first start."""

import functools
from contextlib import suppress
from typing import Any

from elasticjob.training.frameworks import hidden
from elasticjob.training.frameworks.patches import is_a

_SAVED = "saved-config"


def allow_the_jobs_own_config(trainer: Any, output: str) -> None:
    """Makes the Trainer's `SaveConfigCallback` overwrite a file that this job has written, and no other job's."""
    for callback in trainer.callbacks:
        if is_a(callback, "SaveConfigCallback") and not callback.overwrite and "setup" not in vars(callback):
            callback.setup = functools.partial(_set_up, callback, output)


def _set_up(callback: Any, output: str, trainer: Any, *arguments: Any, **keywords: Any) -> None:
    folder = hidden.folder(output, suffix=".cli")
    callback.overwrite = trainer.strategy.broadcast(folder.exists(_SAVED))
    type(callback).setup(callback, trainer, *arguments, **keywords)
    with suppress(OSError):
        folder.create(_SAVED)
