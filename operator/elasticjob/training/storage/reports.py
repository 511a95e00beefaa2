"""Tells the agent about checkpoints, through files, because a held job's workers have no channel to it."""

import json
import logging
import os
import threading
from contextlib import suppress
from pathlib import Path

from elasticjob.protocol import records
from elasticjob.protocol.environment import REPORTS_VARIABLE, ROUND_VARIABLE
from elasticjob.training.storage.record import Record

log = logging.getLogger(__name__)

_lock = threading.Lock()
_notices: dict[int, str] = {}  # by round
_outputs: dict[str, int] = {}


def checkpoint(record: Record, location: str, folder: str = "") -> None:
    """Reports the job's newest whole checkpoint. `folder` is the one in which a framework's records are."""
    if max(len(location), len(folder)) <= records.MAX_TEXT // 2:
        _write(
            "checkpoint", records.encode(records.Checkpoint(_round(), record.step, location, int(record.time), folder))
        )


def notice(kind: records.NoticeKind, message: str) -> None:
    """Logs why the job does not resume from its own newest checkpoint, and reports that for an Event."""
    log.warning("%s", message)
    _notices[_round()] = text = f"{_notices.get(_round(), '')} {message}".strip()
    _write("notice", records.encode(records.Notice(_round(), kind, text[: records.MAX_TEXT // 4])))


def upload_problem(problem: str) -> None:
    _write("problem", problem.encode(errors="replace"))


def output(folder: str, since: int) -> None:
    """Asks the agent to upload, once the script has succeeded, the folder's files that have changed since that time."""
    _outputs[folder] = min(since, _outputs.get(folder, since))
    _write("outputs", json.dumps(_outputs).encode(), is_optional=False)


def _round() -> int:
    return int(os.environ.get(ROUND_VARIABLE, 0))


def _write(suffix: str, data: bytes, is_optional: bool = True) -> None:
    if prefix := os.environ.get(REPORTS_VARIABLE):
        with _lock, suppress(*([OSError] if is_optional else [])):
            (partial := Path(f"{prefix}.partial")).write_bytes(data)
            partial.replace(f"{prefix}.{suffix}")
