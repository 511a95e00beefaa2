"""Writes and reads sharded checkpoints, in the format of `torch.distributed.checkpoint`.

torch's own writer needs a process group and renames a file. Ranks that are leaving have no group, and a bucket has no
rename. So each rank writes its pieces by itself, each followed by an index. The rank that then finds every index writes
a manifest of them all, `.metadata` for torch's tools, and the record. The library reads only the manifest, because
unpickling `.metadata` would run whatever code is in it. Each tensor is an archive with a checksum of its own, so a rank
checks just what it reads.
"""

import os
import pickle
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import IO, Any

import torch
from torch import Tensor

from elasticjob.training.compat import functions
from elasticjob.training.errors import Torn
from elasticjob.training.model_state import pieces, trees
from elasticjob.training.model_state.pieces import Contents, Piece, Read, Source, Version
from elasticjob.training.storage import archives
from elasticjob.training.storage.backends import File, Storage
from elasticjob.training.storage.folder import METADATA, Folder, file_name
from elasticjob.training.storage.record import Record

VERSION = 1

_MANIFEST = "elasticjob.pt"

Index = dict[str, Any]  # a piece's "contents", its "file", and the "spans" of its tensors in that


class Writer:
    """Writes one rank's part of one checkpoint."""

    def __init__(self, folder: Folder, version: Version, fields: dict[str, Any]) -> None:
        """`fields` are for the record."""
        self._folder, self._backend, self._version, self._fields = folder, folder.backend, version, fields
        self._name = file_name(version.step, "sharded")

    def is_done(self) -> bool:
        """Whether this checkpoint or a later one is complete."""
        step = self._version.step
        return any(record.step > step or record.path == self._name for record in self._folder.whole(step))

    def add(self, new: Sequence[Piece]) -> bool:
        """Writes the pieces that the checkpoint lacks, and returns `is_done()`."""
        try:
            if not self.is_done():
                for piece in new:
                    if not (self._has_all([piece.number]) and self._read_index(piece.number)):
                        self._write_piece(piece)
                self._finish()
        except FileNotFoundError:
            if not self.is_done():  # else quicker writers have pruned it
                raise
        return self.is_done()

    def _index_name(self, number: int) -> str:
        return f"{self._name}/{self._version.layout}-{number}.index"

    def _has_all(self, numbers: Iterable[int]) -> bool:
        """Whether a listing shows those pieces' indexes. Asking for a missing name would make NFS remember that."""
        return {f"{self._name}/{name}" for name in self._backend.listing(self._name)} >= {
            *map(self._index_name, numbers)
        }

    def _read_index(self, number: int) -> Index | None:
        """Returns a piece's index, or None if it is incomplete."""
        with suppress(Torn), self._backend.reading(self._index_name(number)) as file:
            return dict(archives.load(file.read()))
        return None

    def _write_piece(self, piece: Piece) -> None:
        name = f"{self._version.layout}-{piece.number}-{os.urandom(4).hex()}.distcp"  # two ranks may both write it
        with self._backend.writing(f"{self._name}/{name}") as file:
            spans = [_append(_compact(tensor), file) for tensor in piece.tensors]
        with self._backend.writing(self._index_name(piece.number)) as file:
            archives.save({"contents": piece.contents.plain(), "file": name, "spans": spans}, file)

    def _finish(self) -> None:
        if not self._has_all(needs := self._version.needs):
            return
        indexes = {number: index for number in needs if (index := self._read_index(number))}
        if len(indexes) < len(needs) or self.is_done():
            return
        for record in self._folder.records(self._version.step, of_all_jobs=True):
            if record.path == self._name and not self._folder.is_own(record):
                self._folder.remove(record)  # its manifest is about to be replaced
        with self._backend.writing(f"{self._name}/{_MANIFEST}") as file:
            archives.save({"version": VERSION, "pieces": indexes}, file)
        values = f"{self._version.layout}-values-{os.urandom(4).hex()}.distcp"
        with self._backend.writing(f"{self._name}/{values}") as file:
            metadata = _metadata(indexes, values, file)
        with self._backend.writing(f"{self._name}/{METADATA}") as file:
            pickle.dump(metadata, file)
        files = {index["file"]: File(sum(length for _, length in index["spans"])) for index in indexes.values()}
        files[METADATA] = File(0)  # two ranks may each write their own
        self._folder.add(Record(self._version.step, self._name, self._folder.owner, {self._name: files}, self._fields))


def open_checkpoint(backend: Storage, name: str, location: str) -> Source:
    """Opens a complete sharded checkpoint. Raises `Torn` if its manifest is missing."""
    with suppress(FileNotFoundError), backend.reading(f"{name}/{_MANIFEST}") as file:
        return _source(backend, name, location, archives.load(file.read()))
    raise Torn(f"{_MANIFEST} is missing")


def _source(backend: Storage, name: str, location: str, manifest: Any) -> Source:
    archives.check_version(manifest, VERSION, location)
    indexes: dict[int, Index] = manifest["pieces"]

    def read(number: int, reads: Sequence[Read]) -> None:
        index = indexes[number]
        try:
            with backend.reading(f"{name}/{index['file']}") as file:
                for part in sorted(reads, key=lambda part: part.slot):
                    offset, length = index["spans"][part.slot]
                    file.seek(offset)
                    part.take_from(archives.load(file.read(length)))
        except FileNotFoundError:
            raise Torn(f"{index['file']} is missing") from None

    return Source(location, {number: Contents.of_plain(index["contents"]) for number, index in indexes.items()}, read)


def _compact(tensor: Tensor) -> Tensor:
    """Clones the tensor if it is a view, because `torch.save` would write its whole storage."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _append(value: Any, file: IO[bytes]) -> tuple[int, int]:
    offset = file.tell()
    archives.save(value, file)
    return offset, file.tell() - offset


def _metadata(indexes: dict[int, Index], values_name: str, values: IO[bytes]) -> Any:
    """Returns the metadata for torch's checkpoint tools, and writes everything but tensors to `values`.

    The tools find each part of the State under its name, and the step under "step".
    """
    from torch.distributed.checkpoint import metadata as formats

    contents = {number: Contents.of_plain(index["contents"]) for number, index in indexes.items()}
    outline = pieces.merged_outline(contents)
    paths = {id(found): path for path, found in pieces.placeholders(outline).items()}
    flat, places = functions.flatten({"step": outline["step"], **outline["values"], **outline["objects"]})
    described: dict[str, Any] = {}
    stored = {}
    for key, value in flat.items():
        if id(value) not in paths:
            described[key] = formats.BytesStorageMetadata()
            leaf = trees.replace(value, Tensor, lambda _, tensor: None if tensor.is_meta else tensor)
            stored[formats.MetadataIndex(key)] = functions.storage_info(values_name, *_append(leaf, values))
            continue
        described[key] = formats.TensorStorageMetadata(formats.TensorProperties(value.dtype), value.shape, [])
        for number, chunk in pieces.chunks_of(contents, paths[id(value)]):
            sizes = contents[number].slots[chunk.slot].shape
            described[key].chunks.append(formats.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(sizes)))
            place = functions.storage_info(indexes[number]["file"], *indexes[number]["spans"][chunk.slot])
            stored[formats.MetadataIndex(key, chunk.offsets)] = place
    return formats.Metadata(described, planner_data=places, storage_data=stored)
