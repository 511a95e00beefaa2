"""Writes and reads checkpoints. A reader sees a whole file or none."""

import io
import logging
import math
import os
import pickle
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from elasticjob.training.errors import StateLost
from elasticjob.training.model_state import trees
from elasticjob.training.model_state.folder import Folder
from elasticjob.training.model_state.replica import Replica, Tree

log = logging.getLogger(__name__)

VERSION = 1


class Checkpoints:
    """Saves and loads a replica in one folder, and keeps track of how that goes."""

    is_periodic = True  # the session saves at the start, at intervals, between rounds and at the end

    def __init__(self, folder: Path, interval: float, keep: int) -> None:
        self.folder, self._interval, self._keep = Folder(folder), interval, keep
        self.shared_folder = folder  # where to find out whether all nodes share it
        self.saved_step: int | None = None  # the latest that this rank knows to be on disk
        self.write_problem = ""  # why the latest write failed
        self.sharing_problem = ""  # set if this rank does not see what rank 0 writes
        self.on_change: Callable[[], None] = lambda: None  # called, from any thread, when a write has ended
        self._saved_at = time.monotonic()
        self._writer: threading.Thread | None = None

    @property
    def due(self) -> bool:
        """Whether the interval has passed, and no write is under way."""
        return time.monotonic() - self._saved_at >= self._interval and not self._is_writing

    def make_due(self) -> None:
        self._saved_at = -math.inf

    def newest_step(self) -> int | None:
        return max(self.folder.files("pt"), default=None)

    def save(self, replica: Replica, is_suspended: bool = False) -> None:
        """Saves the replica, or raises `OSError`. Returns once any rank has saved this step, or a later one."""
        self.wait()
        with self._reporting(replica.step):
            if claim := self.folder.claim_or_wait(replica.step):
                with self.folder.holding(claim):
                    self._write(self._contents(replica, is_suspended))

    def save_in_background(self, replica: Replica) -> None:
        """Starts a checkpoint, unless another rank has. Training waits only for a copy to host memory."""
        self._saved_at, step = time.monotonic(), replica.step
        try:
            if self.folder.has(step):
                self._note(step, "")
            elif not self._is_writing and (claim := self.folder.claim(step)):
                with ExitStack() as stack:
                    stack.enter_context(self.folder.holding(claim))
                    tree = trees.copy_to_host(_loadable(replica.export()))
                    arguments = tree, stack.pop_all()
                self._writer = threading.Thread(
                    target=self._write_and_free, args=arguments, name="elasticjob-checkpoint"
                )
                self._writer.start()
        except OSError as error:
            self.note_failure(error)

    def note_failure(self, error: OSError) -> None:
        self._note(
            self.saved_step, f"Can't write to {str(self.folder.path)[:200]}: {error.strerror or str(error):.200}."
        )

    def wait(self) -> None:
        """Waits for the write in the background, if there is one."""
        if self._writer:
            self._writer.join()

    def restore(self, replica: Replica, after: int) -> Path | None:
        """Loads the newest checkpoint of a later step than `after` into the replica, if there is one."""
        if not (found := self.load(after)):
            return None
        path, tree = found[0], replica.upgrade(found[1])
        replica.check_fit(tree, str(path))
        replica.restore(tree)
        return path

    def load(self, after: int = -1) -> tuple[Path, Tree] | None:
        """The newest whole checkpoint of a later step than `after`. Torn ones are renamed on the way."""
        for step in sorted(self.folder.files("pt"), reverse=True):
            if step > after and (tree := self.read(step)):
                return self.folder.file(step, "pt"), tree
        if after < 0 and any(self.folder.files("torn")):
            raise StateLost(f"Every checkpoint in {self.folder.path} is torn. To start afresh, empty that folder.")
        return None

    def read(self, step: int) -> Tree | None:
        """That step's file, or None if it is torn."""
        path = self.folder.file(step, "pt")
        if damage := _damage(path):
            log.warning("Skipping the torn checkpoint %s: %s", path, damage)
            path.replace(path.with_suffix(".torn"))  # or it would count as one to keep
            return None
        tree = torch.load(path, map_location="cpu", weights_only=True)
        if (version := tree.get("version") if isinstance(tree, dict) else None) != VERSION:
            raise ValueError(f"{path} has format version {version}, and this elasticjob reads version {VERSION}.")
        return dict(tree)

    @property
    def _is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def _contents(self, replica: Replica, is_suspended: bool) -> Tree:
        return _loadable(replica.export())

    def _note(self, saved_step: int | None, problem: str) -> None:
        if problem and problem != self.write_problem:
            log.warning("%s", problem)
        self.saved_step, self.write_problem = saved_step, problem
        self.on_change()

    @contextmanager
    def _reporting(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.note_failure(error)
            raise
        self._note(step, "")

    def _write_and_free(self, tree: Tree, claim: ExitStack) -> None:
        with suppress(OSError), self._reporting(tree["step"]), claim:
            self._write(tree)

    def _write(self, tree: Tree) -> None:
        step = tree["step"]
        partial = self.folder.file(step, f"{os.urandom(4).hex()}.partial")
        try:
            write_whole({"version": VERSION, **tree}, self.folder.file(step, "pt"), partial)
        except FileNotFoundError:
            if not self.folder.has(step):  # else it was pruned by a quicker writer
                raise
        self.folder.prune(step, self._keep)


def write_whole(tree: Tree, path: Path, partial: Path) -> None:
    """Saves under the name `partial`, and renames the file once it is on disk."""
    try:
        _save(tree, partial)
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _save(tree: Tree, path: Path) -> None:
    """`torch.save`, with the file system's own error. torch's says only that a write has failed."""
    try:
        torch.save(tree, path)
    except RuntimeError as error:
        with path.open("ab") as file:
            file.write(bytes(1 << 16))
        raise OSError(str(error).partition("\n")[0]) from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(*([OSError] if path.is_dir() else [])):  # some network file systems can't flush a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _damage(path: Path) -> str | None:
    """What is wrong with that file, if anything.

    torch.load does not check its archive's sums. They are zero if torch was told not to compute them.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in filter(lambda entry: entry.CRC, archive.infolist()):
                with archive.open(entry) as data:
                    while data.read(1 << 22):
                        pass
    except (zipfile.BadZipFile, EOFError) as error:
        return str(error)
    return None


def _loadable(tree: Tree) -> Tree:
    """Returns the tree, after checking that `weights_only` will load it. Later it would be too late to find out."""
    for name, part in (tree["objects"] | tree["values"]).items():
        outline: Any = trees.replace(part, torch.Tensor, lambda *_: None)
        try:
            torch.save(outline, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise TypeError(
                f"state.{name} can't go into a checkpoint. Use tensors, numbers, strings, lists and dictionaries, or "
                "allow its class with torch.serialization.add_safe_globals."
            ) from error
    return tree
