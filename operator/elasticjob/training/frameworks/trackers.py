"""Remembers which log and which tracker's run rank 0 writes to, so that any later rank 0 goes on with the same.

Each node has a copy in its agent's folder. The one in the job's hidden folder outlasts a suspension.
"""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from elasticjob.protocol.environment import CHANNEL_VARIABLE, CHECKPOINT_FOLDER_VARIABLE
from elasticjob.training.frameworks import hidden
from elasticjob.training.storage.backends import Mounted, Storage

Runs = dict[str, Any]  # by tracker, as JSON

_FILE, _SUFFIX = "trackers.json", ".trackers"


def active() -> Runs:
    """Returns this process's open runs of Weights & Biases and of MLflow."""
    runs: Runs = {}
    if run := getattr(sys.modules.get("wandb"), "run", None):
        runs["wandb"] = run.id
    if "mlflow.tracking.fluent" in sys.modules and (run := (mlflow := sys.modules["mlflow"]).active_run()):
        runs["mlflow"] = [mlflow.get_tracking_uri(), run.info.run_id]
    return runs


def to_pass_on(opened_by_the_script: Runs) -> Runs:
    """Returns the open runs that another process may resume.

    A script's own run of MLflow's is not among them. It would log its parameters again, and fail if one has changed.
    """
    return {name: run for name, run in active().items() if name != "mlflow" or name not in opened_by_the_script}


def resume(runs: Runs) -> None:
    """Has the next run that this process opens be one of those, by the trackers' own variables."""
    closed = runs.keys() - active().keys()
    if "wandb" in closed:
        os.environ.setdefault("WANDB_RUN_ID", runs["wandb"])
        os.environ.setdefault("WANDB_RESUME", "allow")
    if "mlflow" in closed and mlflow_has(*runs["mlflow"]):
        os.environ.setdefault("MLFLOW_RUN_ID", runs["mlflow"][1])


def mlflow_has(uri: str, run: str) -> bool:
    """Whether that run can be reached. A store on a node's own disk stays behind."""
    with suppress(Exception):
        return bool(import_module("mlflow").MlflowClient(uri).get_run(run).info.lifecycle_stage == "active")
    return False


def recorded(home: str | None = None) -> Runs:
    """Returns what an earlier process on this node has kept, or else one before a suspension."""
    for folder in _folders(home or os.environ.get(CHECKPOINT_FOLDER_VARIABLE)):
        with suppress(OSError, ValueError), folder.reading(_FILE) as file:
            return dict(json.load(file))
    return {}


def record(runs: Runs, home: str | None = None) -> None:
    """Keeps those runs on this node, and in the hidden folder of that output folder. A log is not worth a failure."""
    for folder in _folders(home) if runs else ():
        with suppress(OSError), folder.writing(_FILE) as file:
            file.write(json.dumps(runs).encode())


def _folders(home: str | None) -> list[Storage]:
    return [Mounted(Path(os.environ[CHANNEL_VARIABLE]).parent), *([hidden.folder(home, _SUFFIX)] if home else [])]
