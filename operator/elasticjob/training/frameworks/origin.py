"""Remembers where a training first began, for a job that has no complete checkpoint of its own.

A script that looks for its newest checkpoint may find one that the job has left incomplete, or whose steps were not
exact. It would go on from there as a different run.
"""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from elasticjob.training.storage.backends import Storage
from elasticjob.training.storage.checkpoints import VERSION

log = logging.getLogger(__name__)

_FILE = "origin.json"


class Origin:
    """Records the script's first choice of a checkpoint, and the checkpoints that the training has written since."""

    def __init__(self, folder: Storage) -> None:
        self._folder = folder

    def keep(self, asked: str | None) -> None:
        """Records which checkpoint, if any, the script asks to begin from. Only the job's first call counts."""
        if not self._read():
            self._write({"version": VERSION, "path": asked, "modified": asked and modified(asked), "own": []})

    def note_own(self, path: str) -> None:
        """Records that the training writes that checkpoint."""
        if record := self._read():
            self._write(record | {"own": sorted({*filter(os.path.exists, record["own"]), os.path.realpath(path)})})

    def choose(self, asked: str | None) -> str | None:
        """Returns the checkpoint that the script asks for or, if that is the training's own, its first choice."""
        record = self._read()
        if not (record and asked and os.path.realpath(asked) in record["own"]):
            return asked
        first: str | None = record["path"]
        if first and modified(first) != record["modified"]:
            raise RuntimeError(
                f"The job can't resume exactly from {asked}, and {first}, which it began from, has been changed or "
                "deleted. To go on from what the script finds, create the job again."
            )
        log.warning("The job can't resume exactly from %s, so it starts from %s.", asked, first or "the beginning")
        return first

    def _read(self) -> dict[str, Any]:
        with suppress(OSError), self._folder.reading(_FILE) as file:
            return dict(json.load(file))
        return {}

    def _write(self, record: dict[str, Any]) -> None:
        with suppress(OSError), self._folder.writing(_FILE) as file:  # a job that never saves may have no usable folder
            file.write(json.dumps(record).encode())


def modified(path: str) -> int:
    """Returns the checkpoint's modification time, which shows whether it has been rewritten, or 0 on an error."""
    with suppress(OSError):
        return max(file.stat().st_mtime_ns for file in (Path(path), *Path(path).glob("*.json")))
    return 0
