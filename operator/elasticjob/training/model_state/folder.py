"""The files in a checkpoint folder, and how ranks agree on which of them writes one.

Several ranks may want the same step saved. The first to create its claim file writes it, and keeps touching the claim.
"""

import itertools
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NAME = re.compile(r"step-(\d+)\.(pt|torn|(?:\d+\.)?claim|\w+\.partial)")
_WRITER_TIMEOUT = 5  # a claim whose files stand still for this long is taken over


class Folder:
    """A folder that all nodes share, with one checkpoint file to a step."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def file(self, step: int, suffix: str) -> Path:
        return self.path / f"step-{step:09d}.{suffix}"

    def files(self, suffix: str) -> dict[int, Path]:
        return {step: path for step, kind, path in self._listing() if kind == suffix}

    def has(self, step: int) -> bool:
        """Whether there is a checkpoint of that step, or of a later one."""
        return any(saved >= step for saved in self.files("pt"))

    def claim(self, step: int, attempt: int = 0) -> Path | None:
        """The claim's file, or None if another rank has it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._claim_file(step, attempt).touch(exist_ok=False)
        except FileExistsError:
            return None
        return self._claim_file(step, attempt)

    def claim_or_wait(self, step: int) -> Path | None:
        """A claim on that step, or None once it is saved. If its writer dies, one waiting rank takes over."""
        attempts = itertools.count()
        while not self.has(step):
            attempt = next(attempts)
            if claim := self.claim(step, attempt):
                if not self.has(step):
                    return claim
                claim.unlink(missing_ok=True)  # it was free because its writer has just finished
            elif not self._outlasts(self._claim_file(step, attempt), step):
                attempts = itertools.count(attempt)
        return None

    @contextmanager
    def holding(self, claim: Path) -> Iterator[None]:
        """Shows that the writer is alive while its file does not grow, as in a slow fsync. Then frees the claim."""
        done = threading.Event()

        def touch() -> None:
            while not done.wait(_WRITER_TIMEOUT / 5):
                with suppress(OSError):
                    os.utime(claim)

        threading.Thread(target=touch, name="elasticjob-claim", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            claim.unlink(missing_ok=True)

    def prune(self, saved: int, keep: int) -> None:
        """Deletes all but the newest checkpoints, and what writers of steps up to `saved` have left behind."""
        kept = sorted(self.files("pt"))[-keep:]
        for step, kind, path in self._listing():
            if step < kept[0] if kind in ("pt", "torn") else step <= saved:
                path.unlink(missing_ok=True)

    def _claim_file(self, step: int, attempt: int) -> Path:
        return self.file(step, f"{attempt}.claim" if attempt else "claim")

    def _outlasts(self, claim: Path, step: int) -> bool:
        """Waits for another rank's write. True if the claim is still there when that step's files have gone still."""
        signs, changed_at = None, time.monotonic()
        while claim.exists() and not self.has(step):
            with suppress(FileNotFoundError):
                stats = [path.stat() for own, _, path in self._listing() if own == step]
                if signs != (signs := sorted((stat.st_size, stat.st_mtime_ns) for stat in stats)):
                    changed_at = time.monotonic()
            if time.monotonic() - changed_at > _WRITER_TIMEOUT:
                return True
            time.sleep(0.05)
        return False

    def _listing(self) -> list[tuple[int, str, Path]]:
        paths = self.path.iterdir() if self.path.is_dir() else ()
        return [(int(match[1]), match[2], path) for path in paths if (match := _NAME.fullmatch(path.name))]
