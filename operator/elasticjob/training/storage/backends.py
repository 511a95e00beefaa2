"""Where checkpoints are kept: a mounted folder, or whatever an fsspec URL names. Their errors are `OSError`s."""

import os
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from elasticjob.training.errors import Torn

_URL = re.compile(r"[A-Za-z][\w+.:-]*:/")  # pathlib leaves only one of its slashes
_PASSWORD = re.compile(r"(?<=://)[^/]*@")
_PART_BYTES, _MOST_PARTS = 8 << 20, 10_000
_RACE_SECONDS = 0.1
_COPY_BYTES = 16 << 20


def is_url(folder: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(folder)))


class File(NamedTuple):
    """What is known of one file of a checkpoint."""

    size: int  # in a record, 0 asks only that the file is there
    modified: int = 0  # in nanoseconds, if it is in a mounted folder
    checksum: int | None = None  # its CRC-32


Files = dict[str, File]  # by their paths inside a folder. The name "" stands for a path that is a file itself


class Storage(ABC):
    """A store of files by name. A name may include folders."""

    location: str  # for messages
    is_remote: bool  # then any call may take minutes

    @abstractmethod
    def listing(self, folder: str = "") -> dict[str, str]:
        """Returns the names in that folder, each with a string that changes when its file does."""

    @abstractmethod
    def files(self, name: str) -> Files:
        """Returns that file, or all files below that folder. There are none if it is missing."""

    @abstractmethod
    def reading(self, name: str) -> AbstractContextManager[IO[bytes]]: ...

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Opens a file to write. It appears only if the block succeeds, except that some storage keeps a part of it."""

    @abstractmethod
    def create(self, name: str) -> bool:
        """Creates a small file unless it exists, and returns whether it did."""

    @abstractmethod
    def touch(self, name: str) -> None: ...

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def move(self, name: str, new_name: str) -> None:
        """Moves a file, to put a corrupt one aside. This need not be atomic."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Deletes a file or a whole folder, if it is there."""

    def write_marker(self) -> str:
        """Writes a small file, and returns its name. That is random, so no cache knows it."""
        with self.writing(name := f".shared-{os.urandom(8).hex()}") as file:
            file.write(b"elasticjob is checking that all nodes share this folder.\n")
        return name


class Mounted(Storage):
    """A folder in the file system."""

    is_remote = False

    def __init__(self, path: Path) -> None:
        self.path, self.location = path, str(path)

    def listing(self, folder: str = "") -> dict[str, str]:
        found, place = {}, self.path / folder
        for path in place.iterdir() if place.is_dir() else ():
            with suppress(FileNotFoundError):
                stat = path.stat()
                found[path.name] = f"{stat.st_size} {stat.st_mtime_ns}"
        return found

    def files(self, name: str) -> Files:
        found, place = {}, self.path / name
        inside = [Path(folder, file) for folder, _, files in os.walk(place) for file in files]
        for path in inside if place.is_dir() else [place]:
            with suppress(FileNotFoundError, NotADirectoryError):
                stat = path.stat()
                found["" if path == place else str(path.relative_to(place))] = File(stat.st_size, stat.st_mtime_ns)
        return found

    def reading(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb")

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        path = self._with_parents(name)
        with renaming(path.with_suffix(f".{os.urandom(4).hex()}.partial"), path) as file:
            yield file

    def create(self, name: str) -> bool:
        path = self._with_parents(name)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def touch(self, name: str) -> None:
        os.utime(self.path / name)

    def exists(self, name: str) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return bool((self.path / name).stat())  # `Path.exists` and `os.access` return False on other errors too
        return False

    def move(self, name: str, new_name: str) -> None:
        _move(self.path / name, self.path / new_name)

    def remove(self, name: str) -> None:
        if (path := self.path / name).is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def _with_parents(self, name: str) -> Path:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.path / name


class Remote(Storage):
    """A bucket, or any other file system of the user's fsspec."""

    is_remote = True

    def __init__(self, url: str, setting: str = "checkpoint_dir") -> None:
        """`setting` is the name under which the user has given the URL."""
        self.setting = setting
        self.location = _PASSWORD.sub("", url).rstrip("/")
        if "://" not in url:
            raise ValueError(f"{setting} is {url!r}. Give a URL as a string, because a Path drops a slash of it.")
        try:
            from fsspec.core import url_to_fs

            self._files, root = url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise ValueError(f"The image has no driver for the {setting} {self.location}: {error}") from error
        self._root, self._bucket = root.rstrip("/"), re.sub(r"(?<=.)/.*", "", root)

    def explain(self, error: OSError) -> str:
        """Returns a message for the error. It checks for a missing bucket, which a server may report as any refusal."""
        with suppress(Exception):  # a user may be allowed to list only a part of it
            try:
                self._files.ls(self._bucket)
            except FileNotFoundError:
                return f"the bucket {self._bucket} does not exist"
        return str(error)

    def listing(self, folder: str = "") -> dict[str, str]:
        with self._at(folder) as path, suppress(FileNotFoundError):
            entries = self._files.ls(path, detail=True)
            return {PurePosixPath(entry["name"]).name: repr(entry) for entry in entries}
        return {}

    def files(self, name: str) -> Files:
        with self._at(name) as path, suppress(FileNotFoundError):
            found = self._files.find(path, detail=True)
            start = len(path.strip("/")) + 1
            return {inner.strip("/")[start:]: File(entry["size"]) for inner, entry in found.items()}
        return {}

    @contextmanager
    def reading(self, name: str) -> Iterator[IO[bytes]]:
        with self._at(name) as path, self._files.open(path, "rb") as file:
            yield file

    @contextmanager
    def writing(self, name: str, size: int | None = None) -> Iterator[IO[bytes]]:
        """Given the file's size, it sends small parts. A driver holds the GIL as it copies one, which slows a step."""
        block_size = None if size is None else part_size(size)
        with self._at(name) as path:
            if self._files.exists(self._bucket):  # or the driver would create the bucket
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            file = self._files.open(path, "wb", block_size=block_size, autocommit=False)
            try:
                with file:
                    yield file
                file.commit()
            except BaseException:
                with suppress(Exception):
                    file.discard()
                raise

    def create(self, name: str) -> bool:
        """Creates a file unless it exists.

        Not every store can do so atomically, so two racing calls may both succeed.
        """
        if self.exists(name):
            return False
        with self.writing(name) as file:
            file.write(mark := os.urandom(8))
        time.sleep(_RACE_SECONDS)
        with self._at(name) as path, suppress(FileNotFoundError):
            return bool(self._files.cat_file(path) == mark)
        return False

    def touch(self, name: str) -> None:
        with self._at(name) as path:
            self._files.pipe_file(path, os.urandom(8))

    def exists(self, name: str) -> bool:
        with self._at(name) as path, suppress(FileNotFoundError):
            return bool(self._files.info(path))  # fsspec's own `exists` returns False on any error
        return False

    # fsspec's `mv` and `rm` take *, ? and [] in a path for a pattern, which can match another run's files.

    def move(self, name: str, new_name: str) -> None:
        with self.reading(name) as old, self.writing(new_name) as new:
            shutil.copyfileobj(old, new, _COPY_BYTES)
        self.remove(name)

    def remove(self, name: str) -> None:
        with self._at(name) as path, suppress(FileNotFoundError):
            if self._files.info(path)["type"] != "directory":
                self._files.rm_file(path)
                return
            for inner in self.listing(name):
                self.remove(f"{name}/{inner}")
            if self.exists(name):  # in a bucket, a folder has gone with its last file
                with suppress(OSError):  # a writer has added to it meanwhile
                    self._files.rmdir(path)

    @contextmanager
    def _at(self, name: str) -> Iterator[str]:
        """Yields the driver's path for a name, and turns its errors into `OSError`.

        It first clears the driver's cache, because other ranks write too.
        """
        self._files.invalidate_cache()
        try:
            yield f"{self._root}/{name}".rstrip("/")
        except (OSError, Torn):
            raise
        except Exception as error:  # each driver has classes of its own
            raise OSError(f"{type(error).__name__}: {error}") from error


def part_size(size: int) -> int:
    """Returns the smallest multiple of 8 MiB that cuts a file into fewer parts than S3 allows."""
    return _PART_BYTES * (size // (_PART_BYTES * _MOST_PARTS) + 1)


@contextmanager
def renaming(partial: Path, path: Path) -> Iterator[IO[bytes]]:
    """Writes under the name `partial`, and moves the file once it is on disk."""
    try:
        with partial.open("wb") as file:
            yield file
        _flush(partial)
        _move(partial, path)
        _flush(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _move(path: Path, new_path: Path) -> None:
    """Renames a file, or copies it in a mounted bucket that can't."""
    shutil.move(path, new_path, copy_function=shutil.copyfile)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(*([OSError] if path.is_dir() else [])):  # some network file systems can't flush a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
