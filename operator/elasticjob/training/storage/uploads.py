"""Copies a framework's checkpoints from the nodes' folders to the job's `checkpointUrl`, and back.

Each node that has written a part of a checkpoint uploads that part, and then a record of it. The checkpoint is whole
once all of those nodes have. Nothing is overwritten, so a failed upload can't damage an earlier one.
"""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from elasticjob.training.errors import Torn
from elasticjob.training.storage.backends import File, Files, Mounted, Remote
from elasticjob.training.storage.folder import Folder, file_name
from elasticjob.training.storage.health import LONGEST_OUTAGE, Health
from elasticjob.training.storage.record import Record, copy, join, require_checksum

_KEEP = 2
_BEST = "best"
_RETRY_SECONDS = 5
_POLL_SECONDS = 0.05
_DISK = Mounted(Path("/"))

Group = Sequence[Record]  # the records of one checkpoint, one for each node and the first node's first


@dataclass(frozen=True)
class Upload:
    """One node's share of a checkpoint. Its paths are absolute ones on that node."""

    step: int
    parts: dict[str, Files]  # the checkpoint's own path comes first
    node: int | None = 0  # None if it has only best checkpoints
    nodes: int = 1
    attempt: str = ""  # the same on all nodes that have written it together
    best: dict[str, Files] = field(default_factory=dict)  # the training may load these as it ends. Some may be empty
    fields: dict[str, Any] = field(default_factory=dict)  # its record has them as "given"
    is_contested: bool = False  # other nodes are about to upload the same state

    @property
    def owner(self) -> str:
        return _BEST if self.node is None else f"node-{self.node}"


class Uploads:
    """Uploads in the background, and keeps trying through an outage. A newer checkpoint replaces one that waits."""

    def __init__(self, remote: Remote, when_whole: Callable[[Record], None]) -> None:
        self.health, self._folder, self._when_whole = Health(remote), Folder(remote, ""), when_whole
        self._remote, self._lock = remote, threading.Lock()
        self._waiting: dict[str, Upload] = {}  # by owner
        self._deferred: Upload | None = None
        self.is_busy = False

    def submit(self, upload: Upload, is_deferred: bool = False) -> None:
        """Queues an upload. A deferred one begins only at `wait`, unless a newer one has replaced it by then."""
        if upload.node is not None:
            self._deferred = upload if is_deferred else None
        if is_deferred:
            return
        with self._lock:
            self._waiting[upload.owner], was_busy, self.is_busy = upload, self.is_busy, True
        if not was_busy:
            threading.Thread(target=self._run, name="elasticjob-upload", daemon=True).start()
            self.health.watch(lambda: self.is_busy, when_back=lambda: None)

    def wait(self) -> None:
        """Returns once nothing is left to upload. Raises `OSError` if the storage fails for ten minutes."""
        if self._deferred:
            self.submit(self._deferred)
        worked_at = time.monotonic()
        while self.is_busy:
            self.health.interrupt_if_due()
            if not (problem := self.health.problem):
                worked_at = time.monotonic()
            elif time.monotonic() - worked_at > LONGEST_OUTAGE:
                raise OSError(problem)
            time.sleep(_POLL_SECONDS)

    def newest(self, before: float) -> Group:
        """Returns the newest whole checkpoint before that step. It is empty if there is none."""
        return next((group for group in self._groups() if group[0].step < before), ())

    def forget_after(self, step: int) -> None:
        self.wait()
        for record in self._folder.records(step + 1):
            self._folder.remove(record)

    def download(self, group: Group) -> dict[str, Files]:
        """Gives this node a checkpoint's files, and returns them. A damaged one is forgotten, and raises `Torn`."""
        parts: dict[str, Files] = {}
        try:
            for record in group:
                for path in record.fields["own"]:
                    parts[path] = parts.get(path, {}) | self._download_part(record, path)
        except Torn:
            self._folder.remove(group[0])
            raise
        self.download_best(group[0].fields["best"])
        return parts

    def download_best(self, paths: Sequence[str]) -> None:
        """Gives this node the newest copies of those checkpoints, unless its own files are newer."""
        for record, path in self._holders_of(paths):
            self._download_part(record, path, keeps_newer=True)

    def _run(self) -> None:
        while upload := self._take():
            try:
                self._upload_once(upload)
                self.health.note_saved(upload.step)
            except Torn:
                pass  # the framework has replaced it, so a later one follows
            except Exception as error:
                self.health.note_failure(error if isinstance(error, OSError) else OSError(repr(error)))
                time.sleep(_RETRY_SECONDS)
                with self._lock:
                    self._waiting.setdefault(upload.owner, upload)

    def _take(self) -> Upload | None:
        with self._lock:
            self.is_busy = bool(self._waiting)
            return self._waiting.pop(next(iter(self._waiting))) if self._waiting else None

    def _upload_once(self, upload: Upload) -> None:
        if not upload.is_contested:
            self._upload(upload)
        elif claim := self._folder.claim_or_wait(upload.step):
            with self._folder.holding(claim):
                self._upload(upload)

    def _upload(self, upload: Upload) -> None:
        folder = file_name(upload.step, f"{os.urandom(4).hex()}.d")
        try:
            with ExitStack() as stack:  # a file that is open can still be read when the framework has deleted it
                parts = {path: files for path, files in upload.parts.items() if files}
                opened = {path: _open_all(path, files, stack) for path, files in parts.items()}
                for path in self._missing_best(upload):
                    with suppress(Torn):  # a better one has replaced it
                        opened[path], parts[path] = _open_all(path, upload.best[path], stack), upload.best[path]
                if upload.node is None and not parts:
                    return
                names = {path: f"{folder}/{number}/{Path(path).name}" for number, path in enumerate(parts)}
                sent = {names[path]: self._upload_part(names[path], parts[path], opened[path]) for path in parts}
        except Torn:
            self._folder.backend.remove(folder)
            raise
        own = [path for path in upload.parts if path in parts]
        fields: dict[str, Any] = {"names": names, "own": own, "best": list(upload.best)}
        fields |= {"nodes": upload.nodes, "attempt": upload.attempt, "given": upload.fields}
        self._folder.add(Record(upload.step, next(iter(sent), ""), upload.owner, sent, fields))
        if kept := list(itertools.islice(self._groups(), _KEEP)):
            self._when_whole(kept[0][0])
            if len(kept) == _KEEP:
                best = [*upload.best, *(path for group in kept for path in group[0].fields["best"])]
                holders = [record for record, _ in self._holders_of(best)]
                self._folder.remove_before(kept[-1][0].step, but=holders)

    def _missing_best(self, upload: Upload) -> list[str]:
        """Returns the best checkpoints that are not uploaded yet. The record that is about to be replaced has none."""
        held = self._holders_of(list(upload.best))
        others = [(r, path) for r, path in held if (r.owner, r.step) != (upload.owner, upload.step)]
        present = {path for record, path in others if not _is_newer(upload.best[path], _files_of(record, path))}
        return [path for path, files in upload.best.items() if files and path not in {*present, *upload.parts}]

    def _upload_part(self, name: str, files: Files, opened: dict[str, IO[bytes]]) -> Files:
        sent = {}
        for inner, file in files.items():
            with self._remote.writing(join(name, inner), file.size) as target:
                sent[inner] = file._replace(checksum=copy(opened[inner], target).checksum)
            if not _is_unchanged(opened[inner], file):
                raise Torn(f"{inner} has changed")
        return sent

    def _download_part(self, record: Record, path: str, keeps_newer: bool = False) -> Files:
        files, present = _files_of(record, path), _DISK.files(path)
        for inner, file in files.items():
            own = present.get(inner)
            if not (
                own and ((keeps_newer and own.modified > file.modified) or _is_a_copy(join(path, inner), own, file))
            ):
                source = join(record.fields["names"][path], inner)
                with self._folder.backend.reading(source) as remote, _DISK.writing(join(path, inner)) as local:
                    require_checksum(copy(remote, local), file, f"{self._folder.backend.location}/{source}")
                os.utime(join(path, inner), ns=(file.modified, file.modified))  # `origin.modified` compares it
        return files

    def _groups(self) -> Iterator[Group]:
        for _, of_a_step in itertools.groupby(self._folder.whole(), lambda record: record.step):
            by_owner = {record.owner: record for record in of_a_step}
            if first := by_owner.get("node-0"):
                others = (by_owner.get(f"node-{node}") for node in range(1, first.fields["nodes"]))
                group = [first, *(r for r in others if r and r.fields["attempt"] == first.fields["attempt"])]
                if len(group) == first.fields["nodes"]:
                    yield group

    def _holders_of(self, paths: Sequence[str]) -> list[tuple[Record, str]]:
        """Returns, for each of those paths and each node, the newest record with a copy of it."""
        found: dict[tuple[str | None, str], Record] = {}
        for record in self._folder.records() if paths else ():
            for path in record.fields["names"].keys() & set(paths):
                found.setdefault((record.owner, path), record)
        return [(record, path) for (_, path), record in found.items()]


def _files_of(record: Record, path: str) -> Files:
    return record.parts[record.fields["names"][path]]


def _is_newer(files: Files, uploaded: Files) -> bool:
    return any(name not in uploaded or file.modified > uploaded[name].modified for name, file in files.items())


def _open_all(path: str, files: Files, stack: ExitStack) -> dict[str, IO[bytes]]:
    try:
        opened = {inner: stack.enter_context(_DISK.reading(join(path, inner))) for inner in files}
    except FileNotFoundError as error:
        raise Torn(str(error)) from error
    if not all(_is_unchanged(opened[inner], file) for inner, file in files.items()):
        raise Torn(f"{path} has changed")
    return opened


def _is_a_copy(path: str, own: File, file: File) -> bool:
    if own.size != file.size:
        return False
    with _DISK.reading(path) as opened:
        return copy(opened).checksum == file.checksum


def _is_unchanged(opened: IO[bytes], file: File) -> bool:
    stat = os.fstat(opened.fileno())
    return (stat.st_size, stat.st_mtime_ns) == file[:2]
