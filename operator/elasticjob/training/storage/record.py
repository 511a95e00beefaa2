"""A checkpoint's record, which says whose it is and which files it has. It is written last, and so marks it whole."""

import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from elasticjob.training.errors import Torn
from elasticjob.training.storage import archives
from elasticjob.training.storage.backends import File, Files, Storage

VERSION = 1

_BLOCK_BYTES = 8 << 20


@dataclass(frozen=True)
class Record:
    """Describes one checkpoint. A relative path is in the record's own folder, and is deleted along with it."""

    step: int
    path: str
    owner: str | None  # the job's run id, or "" outside a job. None for a checkpoint that has no record
    parts: dict[str, Files] = field(default_factory=dict)  # by path: its own, and any other that resuming needs
    fields: dict[str, Any] = field(default_factory=dict)  # the run's settings, and whatever else its writer adds
    time: float = field(default_factory=time.time)

    def write(self, file: IO[bytes]) -> None:
        parts = {path: {name: list(found) for name, found in files.items()} for path, files in self.parts.items()}
        archives.save({"version": VERSION, **vars(self), "parts": parts}, file)

    @classmethod
    def read(cls, file: IO[bytes], location: str) -> "Record":
        """Reads a record. Raises `Torn` if it is incomplete."""
        tree = archives.load(file.read())
        archives.check_version(tree, VERSION, location)
        parts = {path: {name: File(*found) for name, found in files.items()} for path, files in tree["parts"].items()}
        return cls(tree["step"], tree["path"], tree["owner"], parts, tree["fields"], tree["time"])

    def each_file(self) -> Iterator[tuple[str, File]]:
        """Yields the path and the description of each file."""
        for path, files in self.parts.items():
            for name, file in files.items():
                yield join(path, name), file

    def check_sizes(self, storage: Storage) -> None:
        """Raises `FileNotFoundError` if a part has been deleted, and `Torn` if one of its files is missing or cut."""
        for path, files in (self.parts or {self.path: {}}).items():
            if not (found := storage.files(path)):
                raise FileNotFoundError(path)
            for name, file in files.items():
                if name not in found:
                    raise Torn(f"{join(path, name)} is missing")
                if file.size not in (0, found[name].size):
                    raise Torn(f"{join(path, name)} has {found[name].size} bytes, but had {file.size}")

    def check_contents(self, storage: Storage) -> None:
        """Reads each file that has a checksum, and raises `Torn` if that differs."""
        for path, file in self.each_file():
            if file.checksum is not None:
                with storage.reading(path) as opened:
                    require_checksum(copy(opened), file, path)


class Summing:
    """A file that computes the size and the checksum of what is written to it, and passes that on to `target`."""

    def __init__(self, target: IO[bytes] | None) -> None:
        self._target, self.size, self.checksum = target, 0, 0

    def write(self, data: bytes) -> int:
        self.size, self.checksum = self.size + (size := memoryview(data).nbytes), zlib.crc32(data, self.checksum)
        return self._target.write(data) if self._target else size

    def flush(self) -> None:
        """Does nothing, since the target is flushed as it closes."""


def copy(source: IO[bytes], target: IO[bytes] | None = None) -> Summing:
    """Reads a file block by block, writes it to `target` if there is one, and returns its size and its checksum."""
    summing = Summing(target)
    while block := source.read(_BLOCK_BYTES):
        summing.write(block)
    return summing


def require_checksum(found: Summing, file: File, path: str) -> None:
    if (found.size, found.checksum) != (file.size, file.checksum):
        raise Torn(f"{path} has another checksum than when it was written")


def join(path: str, name: str) -> str:
    """Returns the path of one of `Files`."""
    return f"{path}/{name}" if name else path
