"""Remembers where each of a script's trainings first began, and which checkpoints it has written since.

A script that looks for its newest checkpoint may find one that the job has left incomplete, or whose steps were not
exact. It would go on from there as a different run. And a script that trains several times may skip, after a restart,
the trainings that it has finished. The next one must not be taken for one of those.
"""

import base64
import hashlib
import io
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from elasticjob.training.errors import CannotResume, SettingsChanged
from elasticjob.training.model_state import digests, generators, sharding
from elasticjob.training.settings.edits import edited_part
from elasticjob.training.storage import archives
from elasticjob.training.storage.backends import Storage
from elasticjob.training.storage.checkpoints import VERSION
from elasticjob.training.storage.record import join

log = logging.getLogger(__name__)

SHARDED = "sharded"  # stands for the weights of a save that has no `fingerprint`

_FILE, _ENDED, _OWN, _GENERATORS = "origin.json", "ended", "own", "generators"
_TRAINERS_FILES = ("*.safetensors", "*.pt", "trainer_state.json")  # a callback may add others to a checkpoint later
_ELEMENTS = 16  # of each parameter, in a fingerprint


class Request(NamedTuple):
    """What the script asks of one call of a framework's training."""

    path: str | None  # the checkpoint to begin from
    call_site: str | None  # None if the script's calls can't be told apart
    variables: dict[str, str]  # digests of the script's, if the call is in a loop
    program: dict[str, str]  # digests that show an edit
    length: str  # its limits in steps and in epochs
    weights: str  # the `fingerprint` of the model that it passes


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

    def forget_unless_saved(self) -> bool:
        """Deletes the record if the training has never saved, and returns whether it has done so."""
        if is_unused := not self._folder.exists(_OWN):
            self._folder.remove(_FILE)
            self._folder.remove(_GENERATORS)
        return is_unused

    def repeat_generators(self, follows_another: bool) -> None:
        """Gives this rank the RNG states that it first began with, if another training came before this one.

        A script that skips that training skips its draws too.
        """
        if self._folder.exists(name := f"{_GENERATORS}/{os.environ.get('RANK', 0)}.pt"):
            with self._folder.reading(name) as file:
                generators.write(torch.load(io.BytesIO(file.read()), weights_only=True))
        elif follows_another:
            with suppress(OSError), self._folder.writing(name) as file:
                archives.save(generators.read_all(), file)

    def note_own(self, path: str, model: nn.Module) -> None:
        """Records that the training writes that model to that checkpoint, or raises `OSError`."""
        for mark in (_digest(path), fingerprint(model) or SHARDED):
            self._folder.create(f"{_OWN}/{mark}")

    def note_end(self) -> None:
        """Records that the training has returned to the script."""
        if self._folder.listing():
            self._folder.create(_ENDED)

    def export(self) -> dict[str, str]:
        """Returns the record's files, for a node that does not share the folder."""
        found = {}
        for name in (
            join(part, name) for part in (_FILE, _ENDED, _OWN, _GENERATORS) for name in self._folder.files(part)
        ):
            with self._folder.reading(name) as file:
                found[name] = base64.b64encode(file.read()).decode()
        return found

    def restore(self, files: dict[str, str]) -> None:
        for name, data in files.items():
            with self._folder.writing(name) as file:
                file.write(base64.b64decode(data))

    def has_written(self, path: str | None) -> bool:
        return path is not None and self._folder.exists(f"{_OWN}/{_digest(path)}")

    def is_resumed_by(self, request: Request) -> bool:
        """Whether the script asks to go on from one of this training's checkpoints, up to the same end."""
        return self.has_written(request.path) and self.read().get("length") == request.length

    def has_saved(self, weights: str) -> bool:
        return bool(weights) and self._folder.exists(f"{_OWN}/{weights}")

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
            record: dict[str, Any] = json.load(file)
            archives.check_version(record, VERSION, _FILE)
            return record
        return {}


def recognize(request: Request, trainings: Sequence[Origin]) -> int:
    """Returns the index of the recorded training that the script asks for, or `len(trainings)` if it is a new one.

    `trainings` are those that this process has yet to call or skip. The first can't have been skipped unless it has
    ended. If it has, the call site decides. A script may also resume a training in another line than it began it in,
    so a training counts too if it has the same length and has written the checkpoint that the script asks for.

    In each case the variables must agree, because a search may draw other hyperparameters in each start. It raises if
    an edit may be why they don't, since a new training would overwrite the old one's checkpoints.
    """
    if not trainings:
        return 0
    records = [training.read() for training in trainings]
    changed = [changed_variable(request, record) for record in records]
    if len(trainings) == 1 and not trainings[0].has_ended():
        likely = [0]
    else:
        likely = [
            n for n, record in enumerate(records) if request.call_site and record.get("call_site") == request.call_site
        ]
    if len(alike := [index for index in likely if not changed[index]]) == 1:
        return alike[0]
    for index in reversed(range(len(trainings))):
        if not changed[index] and trainings[index].is_resumed_by(request):
            return index
    if likely and (name := changed[likely[-1]]):
        if request.call_site and edited_part(request.program, records[likely[-1]].get("program", {})):
            raise SettingsChanged(
                f"The job can't resume after this edit: {name} has changed. Take that back, or create a new job."
            )
        log.warning("This call is a new training, because %s has changed.", name)
    else:
        log.warning("This call is none of the trainings that the job has recorded, so it counts as a new one.")
    return len(trainings)


def changed_variable(request: Request, record: dict[str, Any]) -> str | None:
    """Returns a variable that has another value than in the record. One that either of them lacks does not count."""
    recorded = record.get("variables", {})
    return next((path for path, digest in request.variables.items() if recorded.get(path, digest) != digest), None)


def without_stale_path(request: Request, skipped: Sequence[Origin]) -> Request:
    """Returns the request without a checkpoint that another trial has left in its place."""
    for training in skipped:
        if request.path and changed_variable(request, training.read()) and training.is_resumed_by(request):
            return request._replace(path=training.instead_of(request.path))
    return request


def fingerprint(model: nn.Module) -> str:
    """Returns a digest of a few values of each weight, which survives a cast to bfloat16. A sharded model has none."""
    plain = (p for p in model.parameters() if type(p) is nn.Parameter and p.is_floating_point() and not p.is_meta)
    samples = [] if sharding.kinds_of(model) else [p.detach().to_dense().flatten()[:_ELEMENTS] for p in plain]
    return digests.of([sample.bfloat16() for sample in samples]) if any(map(len, samples)) else ""


def cannot_resume(asked: str, why: str) -> CannotResume:
    """Returns the error for a job that can neither resume exactly nor go back to where it began."""
    return CannotResume(
        f"The job can't resume exactly from {asked}, and {why}. To go on from what the script finds, create the job "
        "again with resizePolicy: Restart and equal bounds. Its run may then differ from an undisturbed one."
    )


def modified(path: str) -> int:
    """Returns the checkpoint's modification time, which shows whether it has been rewritten, or 0 on an error."""
    with suppress(OSError):
        files = [file for pattern in _TRAINERS_FILES for file in Path(path).glob(pattern)]
        return max(file.stat().st_mtime_ns for file in files or [Path(path)])
    return 0


def _digest(path: str) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]
