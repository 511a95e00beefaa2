"""Starts transformers' own progress bar and loggers in a process that has become rank 0."""

from typing import Any

from elasticjob.training.frameworks.patches import is_a, replaced
from elasticjob.training.frameworks.trackers import Runs


def runs_of(trainer: Any) -> Runs:
    """Returns the folder of TensorBoard's log, whose default name has the time and the host."""
    writer = next((callback.tb_writer for callback in _tensorboards(trainer)), None)
    return {"tensorboard": str(writer.get_logdir())} if writer else {}


def resume(trainer: Any, runs: Runs) -> None:
    """Has TensorBoard write to that folder, unless the script has given it a writer."""
    for callback in _tensorboards(trainer):
        if "tensorboard" in runs and callback.tb_writer is None:
            callback.tb_writer = callback._SummaryWriter(log_dir=runs["tensorboard"])


def start(trainer: Any, runs: Runs) -> None:
    handler = trainer.callback_handler
    own = list(filter(_reports, handler.callbacks))
    resume(trainer, runs)
    for callback in own:
        vars(callback).update({"_initialized": False} if "_initialized" in vars(callback) else {})
    with replaced(handler, callbacks=own):
        handler.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)


def _tensorboards(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if is_a(callback, "TensorBoardCallback")]


def _reports(callback: Any) -> bool:
    """Whether it is transformers' progress bar or one of its loggers, or a subclass of one."""
    modules = (kind.__module__ for kind in type(callback).__mro__)
    return is_a(callback, "ProgressCallback") or any(name.startswith("transformers.integrations") for name in modules)
