"""Checkpoints in a shared folder, one file to a step. A reader sees a whole file or none.

Several ranks may want the same step saved. The first to create its `.claim` file writes it.
"""

import io
import logging
import os
import pickle
import re
import threading
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from elasticjob.training.errors import StateLost
from elasticjob.training.model_state import trees
from elasticjob.training.model_state.replica import Replica, Tree

log = logging.getLogger(__name__)

VERSION = 1
_NAME = re.compile(r"step-(\d+)\.(pt|torn|claim|\w+\.partial)")
_WRITER_TIMEOUT = 5  # a claim whose files stand still for this long is taken over


class Checkpoints:
    """Saves and loads a replica in one folder, and deletes old checkpoints."""

    def __init__(self, folder: Path, interval: float, keep: int) -> None:
        self._folder, self._interval, self._keep = folder, interval, keep
        self._saved_at = time.monotonic()
        self._writer: threading.Thread | None = None

    @property
    def due(self) -> bool:
        """Whether the interval has passed, and no write is under way."""
        return time.monotonic() - self._saved_at >= self._interval and not self._is_writing

    def newest_step(self) -> int | None:
        return max(self._files("pt"), default=None)

    def save(self, replica: Replica) -> None:
        """Saves the replica. Returns once this step, or a later one, is on disk, whichever rank wrote it."""
        self.wait()
        step = replica.step
        if not self._has(step) and (self._claim(step) or not self._wait_for_other_writer(step)):
            self._write(_loadable(replica.export()))

    def save_in_background(self, replica: Replica) -> None:
        """Starts a checkpoint, unless another rank has. Training waits only for a copy to host memory."""
        self._saved_at = time.monotonic()
        try:
            if self._is_writing or self._has(replica.step) or not self._claim(replica.step):
                return
        except OSError as error:
            log.warning("Could not save step %d in %s: %s", replica.step, self._folder, error)
            return
        tree = trees.copy_to_host(_loadable(replica.export()))
        self._writer = threading.Thread(target=self._write_or_warn, args=(tree,), name="elasticjob-checkpoint")
        self._writer.start()

    def wait(self) -> None:
        """Waits for the write in the background, if there is one."""
        if self._writer:
            self._writer.join()

    def load(self, after: int = -1) -> tuple[Path, Tree] | None:
        """The newest whole checkpoint of a later step than `after`. Torn ones are renamed on the way."""
        for step, path in sorted(self._files("pt").items(), reverse=True):
            if step <= after:
                break
            if damage := _damage(path):
                log.warning("Skipping the torn checkpoint %s: %s", path, damage)
                path.replace(path.with_suffix(".torn"))  # or it would count as one to keep
                continue
            tree = torch.load(path, map_location="cpu", weights_only=True)
            if (version := tree.get("version") if isinstance(tree, dict) else None) != VERSION:
                raise ValueError(f"{path} has format version {version}, and this elasticjob reads version {VERSION}.")
            return path, tree
        if after < 0 and any(self._files("torn")):
            raise StateLost(f"Every checkpoint in {self._folder} is torn. To start afresh, empty that folder.")
        return None

    @property
    def _is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def _has(self, step: int) -> bool:
        return any(saved >= step for saved in self._files("pt"))

    def _path(self, step: int, suffix: str) -> Path:
        return self._folder / f"step-{step:09d}.{suffix}"

    def _listing(self) -> list[tuple[int, str, Path]]:
        paths = self._folder.iterdir() if self._folder.exists() else ()
        return [(int(match[1]), match[2], path) for path in paths if (match := _NAME.fullmatch(path.name))]

    def _files(self, suffix: str) -> dict[int, Path]:
        return {step: path for step, kind, path in self._listing() if kind == suffix}

    def _claim(self, step: int) -> bool:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._path(step, "claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _wait_for_other_writer(self, step: int) -> bool:
        """Waits for the rank that has claimed this step. False if it seems to have died, or has given up."""
        size, grew_at = 0, time.monotonic()
        while not self._has(step):
            with suppress(FileNotFoundError):
                if (now := sum(path.stat().st_size for own, _, path in self._listing() if own == step)) != size:
                    size, grew_at = now, time.monotonic()
            if time.monotonic() - grew_at > _WRITER_TIMEOUT or not self._path(step, "claim").exists():
                return self._has(step)
            time.sleep(0.05)
        return True

    def _write_or_warn(self, tree: Tree) -> None:
        try:
            self._write(tree)
        except (OSError, RuntimeError) as error:
            log.warning("Could not save step %d in %s: %s", tree["step"], self._folder, error)

    def _write(self, tree: Tree) -> None:
        step = tree["step"]
        partial = self._path(step, f"{os.urandom(4).hex()}.partial")
        try:
            torch.save({"version": VERSION, **tree}, partial)
            _flush(partial)
            partial.replace(self._path(step, "pt"))
            _flush(self._folder)
        except FileNotFoundError:
            if not self._has(step):  # else it was pruned by a quicker writer
                raise
        finally:
            partial.unlink(missing_ok=True)
            self._path(step, "claim").unlink(missing_ok=True)
        self._prune(step)

    def _prune(self, saved: int) -> None:
        kept = sorted(self._files("pt"))[-self._keep :]
        for step, kind, path in self._listing():
            if step < kept[0] if kind in ("pt", "torn") else step <= saved:
                path.unlink(missing_ok=True)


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
