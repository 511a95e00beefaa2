"""The files in a checkpoint folder, and how ranks agree on which of them writes one.

Several ranks may want the same step saved. The first to create its claim file writes it, and keeps touching the claim.
"""

import itertools
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from elasticjob.training.storage.backends import Storage

WHOLE_MARK = ".metadata"  # a sharded checkpoint's last file

_NAME = re.compile(r"step-(\d+)\.(pt|sharded|torn|(?:\d+\.)?claim|\w+\.partial)")
_WRITER_TIMEOUT = 5  # seconds; a claim is taken over if its step's files don't change for this long


def file_name(step: int, kind: str) -> str:
    return f"step-{step:09d}.{kind}"


class Folder:
    """A folder that all nodes share. A step's checkpoint in it is one file or, if it is sharded, a folder of them."""

    def __init__(self, backend: Storage) -> None:
        self.backend = backend

    def checkpoints(self) -> list[tuple[int, str]]:
        """Returns each complete checkpoint's step and name, newest first.

        At equal steps the sharded one comes first, because it has more parts.
        """
        whole = ((step, name) for step, kind, name, _ in self._listing() if self._is_whole(kind, name))
        return sorted(whole, reverse=True)

    def has(self, step: int) -> bool:
        """Whether there is a checkpoint of that step, or of a later one."""
        return any(saved >= step for saved, _ in self.checkpoints())

    def has_torn(self) -> bool:
        return any(kind == "torn" for _, kind, _, _ in self._listing())

    def put_aside(self, step: int, name: str) -> None:
        """Renames a corrupt checkpoint, so that it is neither loaded nor counted among those to keep."""
        self.backend.move(name if name.endswith(".pt") else f"{name}/{WHOLE_MARK}", file_name(step, "torn"))

    def claim(self, step: int, attempt: int = 0) -> str | None:
        """Claims the writing of a step. Returns the claim file's name, or None if another rank has it."""
        return _claim_name(step, attempt) if self.backend.create(_claim_name(step, attempt)) else None

    def claim_or_wait(self, step: int) -> str | None:
        """Returns a claim on the step, or None once it is saved. If its writer dies, one waiting rank takes over."""
        attempts = itertools.count()
        while not self.has(step):
            attempt = next(attempts)
            if claim := self.claim(step, attempt):
                if not self.has(step):
                    return claim
                self.backend.remove(claim)  # it was free because its writer has just finished
            elif not self._outlasts(_claim_name(step, attempt), step):
                attempts = itertools.count(attempt)
        return None

    @contextmanager
    def holding(self, claim: str) -> Iterator[None]:
        """Touches the claim during the block, and then removes it. That shows life even during a slow fsync."""
        done = threading.Event()

        def touch() -> None:
            while not done.wait(_WRITER_TIMEOUT / 5):
                with suppress(OSError):
                    self.backend.touch(claim)

        toucher = threading.Thread(target=touch, name="elasticjob-claim", daemon=True)
        toucher.start()
        try:
            yield
        finally:
            done.set()
            toucher.join()  # in a bucket, a late touch would make the claim anew
            self.backend.remove(claim)

    def prune(self, saved: int, keep: int) -> None:
        """Deletes all but the newest checkpoints, and what writers of steps up to `saved` have left behind."""
        listing = self._listing()  # list only once: a checkpoint completed in between would look like a leftover
        whole = {name: step for step, kind, name, _ in listing if self._is_whole(kind, name)}
        oldest = min(sorted(set(whole.values()))[-keep:], default=0)
        for step, kind, name, _ in listing:
            if step < oldest if name in whole or kind == "torn" else step <= saved:
                if kind == "sharded":
                    self.backend.remove(f"{name}/{WHOLE_MARK}")  # first, in case the rest is only partly deleted
                self.backend.remove(name)

    def _is_whole(self, kind: str, name: str) -> bool:
        return kind == "pt" or (kind == "sharded" and self.backend.exists(f"{name}/{WHOLE_MARK}"))

    def _outlasts(self, claim: str, step: int) -> bool:
        """Waits for another rank's write. Returns True if the claim remains but the step's files stop changing."""
        signs, changed_at = None, time.monotonic()
        while self.backend.exists(claim) and not self.has(step):
            if signs != (signs := sorted(sign for own, _, _, sign in self._listing() if own == step)):
                changed_at = time.monotonic()
            if time.monotonic() - changed_at > _WRITER_TIMEOUT:
                return True
            time.sleep(0.5 if self.backend.is_remote else 0.05)
        return False

    def _listing(self) -> list[tuple[int, str, str, str]]:
        found = ((_NAME.fullmatch(name), name, sign) for name, sign in self.backend.listing().items())
        return [(int(match[1]), match[2], name, sign) for match, name, sign in found if match]


def _claim_name(step: int, attempt: int) -> str:
    return file_name(step, f"{attempt}.claim" if attempt else "claim")
