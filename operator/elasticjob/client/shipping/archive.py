"""Packs files into one compressed archive, small enough to store in the API server."""

import gzip
import io
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path

from elasticjob.client.errors import ClientError

MOST_PACKED, MOST_UNPACKED = 25_000_000, 250_000_000  # bytes
_LARGEST_NAMED = 5


class _FullError(Exception):
    pass


class _BoundedBuffer(io.BytesIO):
    def write(self, data: bytes) -> int:  # type: ignore[override]
        if self.tell() + len(data) > MOST_PACKED:
            raise _FullError
        return super().write(data)


def pack(files: Mapping[str, Path], root: Path) -> bytes:
    """Returns a reproducible tar.gz of `files`, whose keys are the names in the archive.

    If they are too large, the error lists the largest, relative to `root`.
    """
    sizes = {path: path.lstat().st_size for path in files.values() if not path.is_dir()}
    if sum(sizes.values()) > MOST_UNPACKED:
        raise _too_large(sizes, root)
    packed = _BoundedBuffer()
    try:
        with (
            gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6, mtime=0) as compressed,
            tarfile.open(fileobj=compressed, mode="w", encoding="utf-8") as archive,
        ):
            for name, path in files.items():
                _add(archive, name, path)
    except _FullError:
        raise _too_large(sizes, root) from None
    return packed.getvalue()


def _add(archive: tarfile.TarFile, name: str, path: Path) -> None:
    entry = tarfile.TarInfo(name)
    entry.mtime = 315_619_200  # 1980, before which a wheel can't hold a file
    if path.is_symlink():
        entry.type, entry.linkname = tarfile.SYMTYPE, os.path.relpath(os.path.realpath(path), path.parent)
        archive.addfile(entry)
    elif path.is_dir():
        entry.type, entry.mode = tarfile.DIRTYPE, 0o755
        archive.addfile(entry)
    else:
        with path.open("rb") as file:
            facts = os.fstat(file.fileno())
            entry.size, entry.mode = facts.st_size, 0o755 if facts.st_mode & 0o100 else 0o644
            archive.addfile(entry, file)


def _too_large(sizes: Mapping[Path, int], root: Path) -> ClientError:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_LARGEST_NAMED]
    return ClientError(
        f"the folder has {sum(sizes.values()) / 1e6:,.0f} MB to ship, and the limit is {MOST_PACKED / 1e6:.0f} MB when "
        f"compressed and {MOST_UNPACKED / 1e6:.0f} MB before. Its largest files are:\n"
        + "".join(f"{sizes[path] / 1e6:10,.1f} MB  {os.path.relpath(path, root)}\n" for path in largest)
        + "Untrack what the job does not need and list it in .gitignore. Put data and weights on a volume."
    )
