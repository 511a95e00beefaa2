"""Writes and reads checkpoints. A reader never sees a partly written one."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch

from elasticjob.training.errors import StateLost, Torn
from elasticjob.training.model_state import pieces, trees
from elasticjob.training.model_state.pieces import Piece, Source
from elasticjob.training.model_state.replica import Replica, Tree
from elasticjob.training.storage import archives, sharded
from elasticjob.training.storage.backends import Mounted, Storage
from elasticjob.training.storage.folder import Folder, file_name
from elasticjob.training.storage.health import Health

log = logging.getLogger(__name__)

VERSION = 1

_LISTING_TIMEOUT = 1  # how long a job that can train waits for remote storage


class Checkpoints:
    """Saves and loads the state in one folder."""

    is_periodic = True  # the session saves at the start, at intervals, between rounds and at the end

    def __init__(self, backend: Storage, interval: float, keep: int) -> None:
        self.folder, self.health, self.interval, self._keep = Folder(backend), Health(backend), interval, keep
        self.shared = backend  # the folder that all nodes must share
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
        return max((step for step, _ in self.folder.checkpoints()), default=None)

    def latest_step_or_none(self) -> int | None:
        """Returns the newest checkpoint's step, or None if there is none or the storage fails or is slow to answer."""
        with suppress(OSError):
            return self.health.call_with_timeout(self.newest_step, _LISTING_TIMEOUT)
        return None

    def save(self, replica: Replica, is_suspended: bool = False) -> None:
        """Saves the replica, or raises `OSError`. Returns once any rank has saved this step, or a later one."""
        self.wait()
        with self.health.noting_failure():
            if claim := self.folder.claim_or_wait(replica.step):
                with self.folder.holding(claim):
                    self._write(self._contents(replica, is_suspended))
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
            if any(piece.number == pieces.COMMON for piece in own):
                self.folder.prune(step - 1, self._keep)  # what failed attempts have left may be what fills the disk
            writer = sharded.Writer(self.folder, (*own, *others)[0].version)
            is_whole = writer.add(own)
            give_up_at = patience and 2 * time.monotonic() - started + patience
            while not is_whole and time.monotonic() < give_up_at:
                time.sleep(0.1)
                is_whole = writer.is_done()
            is_whole = is_whole or (bool(others) and writer.add(others))
            if is_whole:
                self.folder.prune(step, self._keep)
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

    def restore(self, replica: Replica, after: int) -> tuple[str, bool] | None:
        """Finds the newest complete checkpoint after step `after`. Returns its name, and whether it was loaded.

        It is not loaded if each rank must `open` it to read its own shards. That is so if it is sharded, or if it has
        objects that the script is yet to attach.
        """
        for step, name in self.folder.checkpoints():
            with suppress(Torn), self._putting_aside_if_torn(step, name):
                if step <= after:
                    break
                if not name.endswith(".pt"):
                    self.open(name, replica)
                    return name, False
                tree = replica.upgrade(self._read(name))
                if replica.is_sharded or tree["objects"].keys() > replica.objects.keys():
                    return name, False
                replica.check_fit(tree, self.location_of(name))
                replica.restore(tree if self.folder.backend.is_remote else trees.copy_to_host(tree))  # ends the mmap
                return name, True
        if after < 0 and self.folder.has_torn():
            place = self.folder.backend.location
            raise StateLost(f"Every checkpoint in {place} is torn. To start afresh, empty that folder.")
        return None

    def open(self, name: str, replica: Replica) -> Source:
        """Opens a checkpoint for partial reads. A read that finds corruption puts it aside and raises `Torn`."""
        location = self.location_of(name)
        if name.endswith(".pt"):
            return pieces.source_of_tree(location, replica.upgrade(self._read(name)))
        source = sharded.open_checkpoint(self.folder.backend, name, location)

        def read(number: int, reads: Sequence[pieces.Read]) -> None:
            with self._putting_aside_if_torn(source.step, name):
                self.health.persistently(lambda: source.read(number, reads))

        return Source(location, source.contents, read)

    def location_of(self, name: str) -> str:
        return f"{self.folder.backend.location}/{name}"

    @contextmanager
    def _putting_aside_if_torn(self, step: int, name: str) -> Iterator[None]:
        try:
            yield
        except Torn as damage:
            log.warning("Skipping the torn checkpoint %s: %s", self.location_of(name), damage)
            with suppress(FileNotFoundError):  # another rank has found the same
                self.folder.put_aside(step, name)
            raise

    def _read(self, name: str) -> Tree:
        """Loads a one-file checkpoint. From a mounted folder it uses mmap, so a rank holds only what it reads."""
        backend = self.folder.backend
        with backend.reading(name) as file:
            if isinstance(backend, Mounted):
                archives.check(file)
                tree = torch.load(str(backend.path / name), map_location="cpu", weights_only=True, mmap=True)
            else:
                tree = archives.load(file.read())
        archives.check_version(tree, VERSION, self.location_of(name))
        return dict(tree)

    def _contents(self, replica: Replica, is_suspended: bool) -> Tree:
        return archives.loadable(replica.export())

    def _write(self, tree: Tree) -> None:
        step = tree["step"]
        try:
            with self.folder.backend.writing(file_name(step, "pt")) as file:
                archives.save({"version": VERSION, **tree}, file)
        except FileNotFoundError:
            if not self.folder.has(step):  # else it was pruned by a quicker writer
                raise
        self.folder.prune(step, self._keep)
