"""Remembers where each of a script's trainings first began, and which checkpoints it has written since.

A script that looks for its newest checkpoint may find one that the job has left incomplete, or whose steps were not
exact. It would go on from there as a different run. And a script that trains several times may skip, after a restart,
the trainings that it has finished. The next one must not be taken for one of those.
"""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from elasticjob.training.storage.backends import Storage
from elasticjob.training.storage.checkpoints import VERSION

log = logging.getLogger(__name__)

_FILE, _ENDED = "origin.json", "ended"


class Request(NamedTuple):
    """What the script asks of one call of a framework's training."""

    path: str | None  # the checkpoint to begin from
    call_site: str | None  # None if the script's calls can't be told apart
    length: str  # its limits in steps and in epochs


class Origin:
    """The record of one training. Each file of it is written once, because several nodes may share the folder."""

    def __init__(self, folder: Storage) -> None:
        self._folder = folder

    def keep(self, request: Request) -> None:
        """Records the script's request. Only the job's first counts."""
        if not self.read():
            record = {"version": VERSION, "modified": request.path and modified(request.path)} | request._asdict()
            # A job that never saves may have no usable folder. Where the record is needed, `instead_of` misses it.
            with suppress(OSError), self._folder.writing(_FILE) as file:
                file.write(json.dumps(record).encode())

    def note_own(self, path: str) -> None:
        """Records that the training writes that checkpoint, or raises `OSError`."""
        self._folder.create(_mark_of(path))

    def note_end(self) -> None:
        """Records that the training has returned to the script."""
        if self._folder.listing():
            self._folder.create(_ENDED)

    def has_written(self, path: str | None) -> bool:
        return path is not None and self._folder.exists(_mark_of(path))

    def has_ended(self) -> bool:
        return self._folder.exists(_ENDED)

    def instead_of(self, asked: str) -> str | None:
        """Returns the checkpoint that the training first began from, because it can't resume exactly from `asked`."""
        record = self.read()
        first: str | None = record.get("path")
        if first and modified(first) != record["modified"]:
            raise cannot_resume(asked, f"{first}, which it began from, has been changed or deleted")
        if not record or self.has_written(first):  # then the record is from a later start than the first
            raise cannot_resume(asked, "it could not record where it began")
        if first != asked:
            log.warning("The job can't resume exactly from %s, so it starts from %s.", asked, first or "the beginning")
        return first

    def read(self) -> dict[str, Any]:
        """Returns the record, which is empty if there is none. Any other error is raised."""
        with suppress(FileNotFoundError, NotADirectoryError), self._folder.reading(_FILE) as file:
            return dict(json.load(file))
        return {}


def recognize(request: Request, trainings: Sequence[Origin]) -> int:
    """Returns which of the recorded trainings that are still to come the script asks for, or their number if none.

    One that has not ended can't have been skipped. Any other must have the same call site or, since a script may resume
    in another line than it begins in, the same length and the checkpoint that the script asks for.
    """
    if len(trainings) < 2 and not any(training.has_ended() for training in trainings):
        return 0
    records = list(enumerate(training.read() for training in trainings))
    same_site = (n for n, record in records if request.call_site and record.get("call_site") == request.call_site)
    resumed = (
        n
        for n, record in records[::-1]
        if record.get("length") == request.length and trainings[n].has_written(request.path)
    )
    return next(same_site, next(resumed, len(trainings)))


def cannot_resume(asked: str, why: str) -> RuntimeError:
    """Returns the error for a job that can neither resume exactly nor go back to where it began."""
    return RuntimeError(
        f"The job can't resume exactly from {asked}, and {why}. To go on from what the script finds, create the job "
        "again with resizePolicy: Restart and equal bounds."
    )


def modified(path: str) -> int:
    """Returns the checkpoint's modification time, which shows whether it has been rewritten, or 0 on an error."""
    with suppress(OSError):
        return max(file.stat().st_mtime_ns for file in (Path(path), *Path(path).glob("*.json")))
    return 0


def _mark_of(path: str) -> str:
    return f"own/{hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]}"
