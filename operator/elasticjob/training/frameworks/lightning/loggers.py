"""Has Lightning's loggers go on with the version or the run of an earlier rank 0."""

import csv
import sys
from contextlib import suppress
from typing import Any

from elasticjob.training import callers
from elasticjob.training.frameworks import trackers
from elasticjob.training.frameworks.patches import do_nothing, is_a, replaced_in_class
from elasticjob.training.frameworks.trackers import Runs

_OF_A_FOLDER = ("_version", "_root_dir", "_save_dir")


def runs_of(trainer: Any) -> Runs:
    """Returns the attributes that say where each logger writes."""
    runs: Runs = {}
    for key, logger in _by_key(trainer).items():
        if is_a(logger, "CSVLogger", "TensorBoardLogger"):
            runs[key] = {name: vars(logger)[name] for name in _OF_A_FOLDER if name in vars(logger)}
            runs[key]["_version"] = logger.version
        elif is_a(logger, "MLFlowLogger"):
            runs[key] = {"_run_id": logger.run_id}
    return runs


def resume(trainer: Any, runs: Runs) -> None:
    for key, logger in _by_key(trainer).items():
        run = runs.get(key, {})
        if "_run_id" not in run:
            vars(logger).update(run)
        elif trackers.mlflow_has(logger._tracking_uri, run["_run_id"]):
            vars(logger).update(run, log_hyperparams=do_nothing)  # which would fail for one that has changed
        if run and is_a(logger, "CSVLogger") and logger._experiment is None:
            _append_to_file(logger)


def _append_to_file(logger: Any) -> None:
    """Opens a CSVLogger's file, which it would delete."""
    stock = next(k for k in type(logger).__mro__ if k.__name__ == "CSVLogger" and callers.is_framework(k.__module__))
    kind = sys.modules[stock.__module__].ExperimentWriter
    with replaced_in_class(kind, _check_log_dir_exists=do_nothing):
        writer = logger.experiment
    with suppress(FileNotFoundError), writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
        writer.metrics_keys = next(csv.reader(file), [])


def _by_key(trainer: Any) -> dict[str, Any]:
    return {f"{type(logger).__name__} {number}": logger for number, logger in enumerate(trainer.loggers)}
