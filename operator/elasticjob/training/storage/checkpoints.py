"""Writes the library's checkpoints, and chooses the one to resume from."""

import io
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import IO, cast

import torch
from torch.optim.lr_scheduler import LRScheduler

from elasticjob.protocol.environment import RUN_VARIABLE
from elasticjob.training.errors import StateLost, Torn
from elasticjob.training.model_state import pieces, trees
from elasticjob.training.model_state.pieces import Piece, Source
from elasticjob.training.model_state.replica import Replica, Tree
from elasticjob.training.settings import edits, values
from elasticjob.training.storage import archives, reports, sharded
from elasticjob.training.storage.backends import File, Mounted, Storage
from elasticjob.training.storage.folder import METADATA, Folder, file_name, step_of
from elasticjob.training.storage.health import Health
from elasticjob.training.storage.lease import Lease
from elasticjob.training.storage.record import Record, Summing, copy, require_checksum

log = logging.getLogger(__name__)

VERSION = 1

_LISTING_TIMEOUT = 1  # how long a job that can train waits for remote storage


class Checkpoints:
    """Saves and loads the state in one folder."""

    is_periodic = True  # the session saves at the start, at intervals, between rounds and at the end
    must_be_shared = True

    def __init__(self, backend: Storage, interval: float, keep: int) -> None:
        self.folder = Folder(backend, os.environ.get(RUN_VARIABLE, ""))
        self.health, self.interval, self._keep = Health(backend), interval, keep
        self.shared = backend  # the folder that all nodes must share
        self.lease = Lease(backend, self.folder.owner)
        self.settings: values.Settings = {}  # those that the training has begun with in this process
        self.program: dict[str, str] = {}  # digests that show an edit
        self._opened: Record | None = None  # the checkpoint that the parts which the script attaches are filled from
        self._failed_steps: set[int] = set()  # those of which this rank could not write its pieces
        self._saved_at = time.monotonic()
        self._writer: threading.Thread | None = None

    @property
    def is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    @property
    def due(self) -> bool:
        """Whether the interval has passed, and no write is under way."""
        return time.monotonic() - self._saved_at >= self.interval and not self.is_writing

    def make_due(self) -> None:
        self._saved_at = -math.inf

    def newest_step(self) -> int | None:
        return next((record.step for record in self.folder.whole()), None)

    def latest_step_or_none(self) -> int | None:
        """Returns the newest checkpoint's step, or None if there is none or the storage fails or is slow to answer."""
        with suppress(OSError):
            return self.health.call_with_timeout(self.newest_step, _LISTING_TIMEOUT)
        return None

    def note_settings(self, replica: Replica) -> None:
        """Records what the script has made its optimizers and schedulers with. Call it before it loads into them.

        A script may scale its rate by the world size, so a job's own checkpoint is refused only after an edit.
        """
        schedulers = [found for found in replica.objects.values() if isinstance(found, LRScheduler)]
        self.settings = values.varying(values.of_optimizers(replica.optimizers(), schedulers)) | self.settings
        self.program = self.program or edits.read_program()
        if self._opened:
            self.require_settings_of(self._opened)
        self._opened = None

    def require_settings_of(self, record: Record) -> None:
        """Raises `SettingsChanged` if that checkpoint was trained with other settings."""
        edited = edits.edited_part(self.program, record.fields.get("program", {}))
        is_own = record.fields.get("writer") == self.folder.owner or not self.folder.owner
        values.require_same(
            self.settings, record.fields.get("settings", {}), self.location_of(record.path), edited, is_own
        )

    def save(self, replica: Replica, is_last: bool = False) -> None:
        """Saves the replica, or raises `OSError`. Returns once any rank has saved this step, or a later one.

        `is_last` says that all nodes are leaving.
        """
        self.wait()
        with self.health.noting_failure():
            if claim := self.folder.claim_or_wait(replica.step):
                with self.folder.holding(claim):
                    self._save_replica(replica, is_last)
        self.health.note_saved(replica.step)

    def save_differing_parts(self, replica: Replica) -> None:
        """Writes this rank's copy of the parts that differ between ranks, of which a checkpoint has only one rank's."""
        if not (self.is_periodic and replica.place and replica.differing):
            return
        tree, parts = replica.export(), replica.differing
        own = {
            name: part
            for name, part in (tree["values"] | tree["objects"]).items()
            if f"state.{name.partition('[')[0]}" in parts
        }
        with self.folder.backend.writing(f"{file_name(replica.step, 'by-rank')}/{replica.place[0]}.pt") as file:
            archives.save(own, file)

    def save_in_background(self, replica: Replica) -> None:
        """Starts a checkpoint, unless another rank has. Training waits only for a copy to host memory."""
        self._saved_at, step, is_remote = time.monotonic(), replica.step, self.folder.backend.is_remote
        held = ExitStack()

        def claim() -> bool:
            if self.folder.has(step):
                self.health.note_saved(step)
            elif name := self.folder.claim(step):
                held.enter_context(self.folder.holding(name))
                return True
            return False

        def write(tree: Tree) -> None:
            if is_remote and not claim():  # asking may take long, so it is left to the thread
                return
            with held:
                self._write(tree)
            self.health.note_saved(step)

        with suppress(OSError), self.health.noting_failure(), ExitStack() as unless_started:
            unless_started.push(held)
            if not self.is_writing and (is_remote or claim()):
                self.in_background(partial(write, trees.copy_to_host(archives.loadable(replica.export()))))
                unless_started.pop_all()

    def save_pieces(self, own: Sequence[Piece], others: Sequence[Piece] = (), patience: float = 0) -> bool:
        """Adds pieces of one version to its sharded checkpoint, and returns whether that is complete.

        It waits for the other ranks for `patience` seconds, plus as long as its own write took. If the checkpoint is
        still incomplete, it adds the missing pieces from `others`.
        """
        step, started = (*own, *others)[0].version.step, time.monotonic()
        with self.health.noting_failure():
            self._remove_failed_attempts(before=step)
            writer = sharded.Writer(self.folder, (*own, *others)[0].version, self._fields())
            self._failed_steps.add(step)
            is_whole = writer.add(own)
            self._failed_steps.discard(step)
            give_up_at = patience and 2 * time.monotonic() - started + patience
            while not is_whole and time.monotonic() < give_up_at:
                time.sleep(0.1)
                is_whole = writer.is_done()
            is_whole = is_whole or (bool(others) and writer.add(others))
            if is_whole:
                self.folder.prune(step, self._keep)
                if record := next(self.folder.whole(step), None):
                    self._report(record)
        self.health.note_saved(step if is_whole else self.health.saved_step)
        return is_whole

    def in_background(self, write: Callable[[], object]) -> None:
        """Runs `write` in a thread, unless a write is in progress. A failure is recorded in `health`."""

        def write_and_note() -> None:
            with suppress(OSError), self.health.noting_failure():
                write()

        self._saved_at = time.monotonic()
        if not self.is_writing:
            self._writer = threading.Thread(target=write_and_note, name="elasticjob-checkpoint", daemon=True)
            self._writer.start()
            self.health.watch(lambda: self.is_writing, when_back=self.make_due)

    def wait(self) -> None:
        """Waits for the write in the background, if there is one."""
        if self._writer:
            self._writer.join()

    def restore(self, replica: Replica, after: int, has_stepped: bool) -> tuple[str, bool] | None:
        """Finds the newest whole checkpoint after step `after`. Returns its name, and whether it was loaded.

        It is not loaded if each rank must `open` it to read its own shards. That is so if it is sharded, or if it has
        objects that the script is yet to attach.
        """
        if after < 0:
            self.lease.require_free(self.health.interrupt_if_due)
        for record in self._candidates(after, has_stepped):
            with suppress(Torn), self._putting_aside_if_torn(record):
                if self._is_deleted(record):
                    continue
                tree = replica.upgrade(self._read(record)) if record.path.endswith(".pt") else None
                self.require_settings_of(record)
                is_loaded = False
                if tree is None:
                    sharded.open_checkpoint(self.folder.backend, record.path, self.location_of(record.path))
                elif not (replica.is_sharded or tree["objects"].keys() > replica.objects.keys()):
                    replica.check_fit(tree, self.location_of(record.path))
                    replica.restore(
                        tree if self.folder.backend.is_remote else trees.copy_to_host(tree)
                    )  # ends the mmap
                    is_loaded = True
                self._adopt(record, has_stepped)
                return record.path, is_loaded
        if after < 0 and self.folder.has_torn():
            place = self.folder.backend.location
            raise StateLost(f"Every checkpoint in {place} is torn. To start afresh, empty that folder.")
        return None

    def open(self, name: str, replica: Replica) -> Source:
        """Opens a checkpoint for partial reads. A read that finds corruption puts it aside and raises `Torn`."""
        location, step = self.location_of(name), step_of(name)
        records = (record for record in self.folder.records(step) if record.path == name)
        record = self._opened = next(records, Record(step, name, None))
        if name.endswith(".pt"):
            return pieces.source_of_tree(location, replica.upgrade(self._read(record)))
        source = sharded.open_checkpoint(self.folder.backend, name, location)

        def read(number: int, reads: Sequence[pieces.Read]) -> None:
            with self._putting_aside_if_torn(record):
                self.health.persistently(lambda: source.read(number, reads))

        return Source(location, source.contents, read)

    def location_of(self, name: str) -> str:
        return name if name.startswith("/") else f"{self.folder.backend.location}/{name}"

    def _candidates(self, after: int, has_stepped: bool) -> list[Record]:
        """Returns the checkpoints that the job may resume from, best first.

        Only a job that has not trained takes another job's. It takes none of step 0, which would only override the
        script's own settings.
        """
        folder = self.folder
        own = list(folder.records(after + 1))
        if after >= 0:
            return own
        if not has_stepped:
            for record in own:
                if not record.step:
                    folder.remove(record)  # so that this start's first weights are saved
        foreign = (record for record in folder.records(of_all_jobs=True) if not (has_stepped or folder.is_own(record)))
        rest = sorted([*foreign, *folder.unrecorded()], key=lambda record: -record.step)
        found = own + rest if folder.owner else sorted(own + rest, key=lambda record: -record.step)
        return [record for record in found if record.step or has_stepped]

    def _adopt(self, record: Record, has_stepped: bool) -> None:
        """Makes the checkpoint that the job resumes from its own, and says so if another job wrote it."""
        if record.owner is None or not self.folder.is_own(record):
            if self.folder.owner and not has_stepped:
                whose = f"the job {record.owner.removesuffix('-run')}" if record.owner else "an earlier run"
                reports.notice("foreign", f"It resumes from {self.location_of(record.path)}, which {whose} wrote.")
            parts = record.parts or {record.path: self.folder.backend.files(record.path)}
            with suppress(OSError):  # the first save reports a folder that can't be written
                self.folder.add(replace(record, owner=self.folder.owner, parts=parts))
        self._report(record)

    def _is_deleted(self, record: Record) -> bool:
        """Whether the checkpoint is gone. Raises `Torn` if only some of it is."""
        try:
            record.check_sizes(self.folder.backend)
        except FileNotFoundError:
            return True
        return False

    @contextmanager
    def _putting_aside_if_torn(self, record: Record) -> Iterator[None]:
        try:
            yield
        except Torn as damage:
            reports.notice("damaged", f"Skipping the torn checkpoint {self.location_of(record.path)}: {damage}.")
            with suppress(FileNotFoundError):  # another rank has found the same
                self._put_aside(record)
            raise

    def _put_aside(self, record: Record) -> None:
        self.folder.put_aside(record)

    def _read(self, record: Record) -> Tree:
        """Loads a one-file checkpoint. From a mounted folder it uses mmap, so a rank holds only what it reads."""
        backend, name = self.folder.backend, record.path
        with backend.reading(name) as opened:
            file = opened if isinstance(backend, Mounted) else io.BytesIO(opened.read())
            if (known := record.parts.get(name, {}).get("")) and known.checksum is not None:
                require_checksum(copy(file), known, name)
                file.seek(0)
            else:
                archives.check(file)
        if isinstance(backend, Mounted):
            tree = torch.load(str(backend.path / name), map_location="cpu", weights_only=True, mmap=True)
        else:
            tree = torch.load(file, map_location="cpu", weights_only=True)
        archives.check_version(tree, VERSION, self.location_of(name))
        return dict(tree)

    def _fields(self) -> Tree:
        """Returns what a record says of the run."""
        settings = {name: setting.value for name, setting in self.settings.items()}
        return {"writer": self.folder.owner, "settings": settings, "program": self.program}

    def _report(self, record: Record) -> None:
        reports.checkpoint(record, self.location_of(record.path))

    def _save_replica(self, replica: Replica, is_last: bool) -> None:
        self._write(archives.loadable(replica.export()))

    def _write(self, tree: Tree) -> None:
        step, name = tree["step"], file_name(tree["step"], "pt")
        self.folder.disown(step, name)
        try:
            with self.folder.backend.writing(name) as file:
                archives.save({"version": VERSION, **tree}, cast(IO[bytes], written := Summing(file)))
            parts = {name: {"": File(written.size, checksum=written.checksum)}}
            self.folder.add(record := Record(step, name, self.folder.owner, parts, self._fields()))
            self._report(record)
        except FileNotFoundError:
            if not self.folder.has(step):  # else it was pruned by a quicker writer
                raise
        self.folder.prune(step, self._keep)

    def _remove_failed_attempts(self, before: int) -> None:
        """Deletes the sharded checkpoints that lack this rank's pieces, since they may be what fills the disk."""
        for step in [step for step in self._failed_steps if step < before]:
            if METADATA not in self.folder.backend.listing(name := file_name(step, "sharded")):
                self.folder.backend.remove(name)
            self._failed_steps.discard(step)
