"""Finds, records and prunes the checkpoints in a folder, and lets ranks agree on which of them writes one.

Several ranks may want the same step saved. The first to create its claim file writes it, and keeps touching the claim.
"""

import itertools
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from elasticjob.training.errors import Torn
from elasticjob.training.storage.backends import Storage
from elasticjob.training.storage.record import Record

METADATA = ".metadata"  # the last file of a sharded checkpoint, and the one by which torch's tools know it

_NAME = re.compile(r"step-(\d+)\.(?:(.+)\.)?(pt|sharded|d|record|torn|claim|partial)")
_NO_JOB = "local"
_WRITER_TIMEOUT = 5  # seconds; a claim is taken over if its step's files don't change for this long


def file_name(step: int, kind: str) -> str:
    return f"step-{step:09d}.{kind}"


def step_of(name: str) -> int:
    return int(name.removeprefix("step-").partition(".")[0])


class _Entry(NamedTuple):
    """A name in the folder's listing."""

    step: int
    name: str
    detail: str | None  # for a record, its owner
    kind: str
    sign: str  # it changes when the file does


class Folder:
    """A folder with records, as one job sees it. Outside a job, the owner is "" and owns them all."""

    def __init__(self, backend: Storage, owner: str) -> None:
        self.backend, self.owner = backend, owner
        self._known: dict[_Entry, Record] = {}

    def records(self, since: int = 0, of_all_jobs: bool = False) -> Iterator[Record]:
        """Yields the job's records from that step on, newest first, whether or not their files are still there."""
        entries = (entry for entry in self._listing() if entry.kind == "record" and entry.step >= since)
        return filter(None, (self._read(entry) for entry in entries if of_all_jobs or self._is_own(entry)))

    def whole(self, since: int = 0) -> Iterator[Record]:
        """Yields the records of the job's whole checkpoints from that step on, newest first."""
        return filter(self.is_whole, self.records(since))

    def is_whole(self, record: Record) -> bool:
        """Whether a listing shows all of a checkpoint's files, with their sizes."""
        with suppress(Torn, FileNotFoundError):
            record.check_sizes(self.backend)
            return True
        return False

    def has(self, step: int) -> bool:
        """Whether the job has a whole checkpoint of that step, or of a later one."""
        return any(self.whole(step))

    def is_own(self, record: Record) -> bool:
        return self.owner in ("", record.owner)

    def unrecorded(self) -> list[Record]:
        """Returns the checkpoints that no record names, newest first. Releases before 0.2 wrote none."""
        named = {record.path for record in self.records(of_all_jobs=True)}
        entries = (entry for entry in self._listing() if entry.name not in named and self._looks_whole(entry))
        return [Record(entry.step, entry.name, None) for entry in entries]

    def has_torn(self) -> bool:
        return any(entry.kind == "torn" for entry in self._listing())

    def add(self, record: Record) -> None:
        """Marks a checkpoint whole, in place of any other that its owner has of that step."""
        with self.backend.writing(_record_name(record)) as file:
            record.write(file)

    def remove(self, record: Record) -> None:
        """Deletes a record, and leaves its files."""
        self.backend.remove(_record_name(record))

    def disown(self, step: int, path: str) -> None:
        """Deletes every job's record of a checkpoint that is about to be overwritten, or is damaged."""
        for record in self.records(step, of_all_jobs=True):
            if record.path == path:
                self.remove(record)

    def put_aside(self, record: Record) -> None:
        """Renames a damaged checkpoint of the library's, so that it is never loaded again."""
        try:
            name = record.path if record.path.endswith(".pt") else f"{record.path}/{METADATA}"
            self.backend.move(name, file_name(record.step, "torn"))
        finally:
            self.disown(record.step, record.path)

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
        """Deletes all but the job's `keep` newest checkpoints in the folder, and what earlier writers have left behind.

        It does nothing unless it sees a whole one of the step `saved`, because a listing can lag. It never deletes what
        another job has recorded. A checkpoint that lies outside the folder keeps its record as long as it exists.
        """
        listing = self._listing()  # list only once: a checkpoint completed in between would look like a leftover
        records = {entry: record for entry in listing if entry.kind == "record" and (record := self._read(entry))}
        own = [record for entry, record in records.items() if self._is_own(entry)]
        newest = list(itertools.islice(filter(self.is_whole, own), keep))
        if not newest or newest[0].step < saved:
            return
        oldest = newest[-1].step if len(newest) == keep else 0
        needed = set[str]()
        for entry, record in records.items():
            is_outside = record.path.startswith("/") and self.backend.exists(record.path)
            if record.step >= saved or record in newest or is_outside or not self._is_own(entry):
                needed |= {entry.name, *(path.partition("/")[0] for path in record.parts)}
        for entry in sorted(listing, key=lambda entry: entry.kind != "record"):  # records first: this may be cut short
            if entry.name in needed or (entry.kind == "record" and not self._is_own(entry)):
                continue
            if entry.kind in ("claim", "partial"):
                is_due = entry.step <= saved
            else:
                is_due = entry.step < oldest or (entry.step < saved and not self._may_be_of_use(entry))
            if is_due:
                if entry.kind == "sharded":
                    self.backend.remove(f"{entry.name}/{METADATA}")
                self.backend.remove(entry.name)

    def remove_before(self, step: int, but: Sequence[Record]) -> None:
        """Deletes everything of earlier steps, except those records and their files."""
        needed = {name.partition("/")[0] for record in but for name in (_record_name(record), *record.parts)}
        for entry in sorted(self._listing(), key=lambda entry: entry.kind != "record"):
            if entry.step < step and entry.name not in needed:
                self.backend.remove(entry.name)

    def _may_be_of_use(self, entry: _Entry) -> bool:
        return entry.kind == "torn" or self._looks_whole(entry)

    def _looks_whole(self, entry: _Entry) -> bool:
        return entry.kind == "pt" or (entry.kind == "sharded" and METADATA in self.backend.listing(entry.name))

    def _is_own(self, entry: _Entry) -> bool:
        return self.owner in ("", entry.detail)

    def _read(self, entry: _Entry) -> Record | None:
        """Returns a record, or None if it is incomplete or has just been pruned."""
        if not (record := self._known.get(entry)):
            with suppress(Torn, FileNotFoundError), self.backend.reading(entry.name) as file:
                record = self._known[entry] = Record.read(file, f"{self.backend.location}/{entry.name}")
        return record

    def _outlasts(self, claim: str, step: int) -> bool:
        """Waits for another rank's write. Returns True if the claim remains but the step's files stop changing."""
        signs, changed_at = None, time.monotonic()
        while self.backend.exists(claim) and not self.has(step):
            if signs != (signs := [entry.sign for entry in self._listing() if entry.step == step]):
                changed_at = time.monotonic()
            if time.monotonic() - changed_at > _WRITER_TIMEOUT:
                return True
            time.sleep(0.5 if self.backend.is_remote else 0.05)
        return False

    def _listing(self) -> list[_Entry]:
        """Returns the entries, newest first. Of one step, a sharded checkpoint comes first: it has more parts."""
        found = ((_NAME.fullmatch(name), name, sign) for name, sign in self.backend.listing().items())
        entries = {_Entry(int(match[1]), name, match[2], match[3], sign) for match, name, sign in found if match}
        self._known = {entry: record for entry, record in self._known.copy().items() if entry in entries}
        return sorted(entries, key=lambda entry: entry[:2], reverse=True)


def _record_name(record: Record) -> str:
    return file_name(record.step, f"{record.owner or _NO_JOB}.record")


def _claim_name(step: int, attempt: int) -> str:
    return file_name(step, f"{attempt}.claim" if attempt else "claim")
