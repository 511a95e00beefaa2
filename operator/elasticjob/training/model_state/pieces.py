"""Splits a sharded job's state at one commit into *pieces*, which outlive their process group.

Every rank has the *common* piece, with all that is not sharded, and one piece with its own shards. A piece has an
*outline*, a tree in which each tensor is a meta tensor of its full shape, and *chunks*, the blocks of those tensors
that it holds.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from elasticjob.training.model_state import digests, trees
from elasticjob.training.model_state.replica import Tree
from elasticjob.training.model_state.slots import Slot, allocate, new_memory, reused_memory

COMMON = -1  # the common piece's number. Any other is numbered by the first rank that has its shards

Offsets = tuple[int, ...]


class Version(NamedTuple):
    """Identifies the commit that pieces belong to. A later one compares as greater."""

    round: int
    step: int
    layout: str  # names one way of sharding, by one group of ranks
    needs: tuple[int, ...]  # the numbers of all its pieces


class Chunk(NamedTuple):
    """Where one of a piece's tensors lies in the full tensor."""

    offsets: Offsets
    slot: int


@dataclass(frozen=True)
class Contents:
    """A piece's metadata: everything except its tensors' bytes."""

    outline: Tree
    chunks: dict[trees.Path, Chunk]  # tied tensors have one slot
    slots: list[Slot]

    def plain(self) -> Any:
        """Returns the contents in types that `torch.load` accepts with `weights_only`."""
        chunks = [(path, *chunk) for path, chunk in self.chunks.items()]
        return self.outline, chunks, list(map(astuple, self.slots))

    @classmethod
    def of_plain(cls, plain: Any) -> "Contents":
        outline, chunks, slots = plain
        return cls(outline, {path: Chunk(*chunk) for path, *chunk in chunks}, [Slot(*slot) for slot in slots])


@dataclass(frozen=True)
class Piece:
    """One piece, with a tensor for each slot."""

    version: Version
    number: int
    contents: Contents
    tensors: list[Tensor]

    def checksum(self) -> int:
        return digests.checksum(self.tensors, with_devices=False)

    def on_host(self, is_copy: bool) -> "Piece":
        """Returns the piece in host memory. Tensors that are already there are shared, unless `is_copy` is set."""
        moving = [slot for slot in self.contents.slots if is_copy or not self.tensors[slot.index].is_cpu]
        new = host_tensors(moving, self.number)
        return replace(self, tensors=[new[at].copy_(t) if at in new else t for at, t in enumerate(self.tensors)])


class Read(NamedTuple):
    """A block of one of a piece's tensors, and where it is to go."""

    slot: int
    offsets: Offsets
    target: Tensor

    def take_from(self, tensor: Tensor) -> None:
        self.target.copy_(block(tensor, self.offsets, self.target.shape))


@dataclass(frozen=True)
class Source:
    """A complete version to read from, in memory or in a checkpoint. Its pieces are in order of preference."""

    name: str  # for messages
    contents: dict[int, Contents]
    read: Callable[[int, Sequence[Read]], None]  # from the piece with that number

    @property
    def step(self) -> int:
        return int(self.contents[COMMON].outline["step"])


def host_tensors(slots: Sequence[Slot], number: int) -> dict[int, Tensor]:
    """Allocates host tensors for a piece. Shard pieces are about equally large, so they reuse freed memory."""
    memory = new_memory if number == COMMON else reused_memory
    return allocate((replace(slot, device="cpu") for slot in slots), {}, memory)


def block(tensor: Tensor, offsets: Offsets, sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]


def placeholders(outline: Any) -> dict[trees.Path, Tensor]:
    """Returns the outline's meta tensors by path. A sparse tensor has none, since it stays in the outline itself."""
    return {path: tensor for path, tensor in trees.tensors(outline).items() if tensor.is_meta}


def merged_outline(contents: Mapping[int, Contents]) -> Tree:
    """Returns the common outline, with each rank's ZeroRedundancyOptimizer state merged in."""
    outline = copy.copy(contents[COMMON].outline)
    objects = outline["objects"] = copy.copy(outline["objects"])
    for number in sorted(contents.keys() - {COMMON}):
        for name, states in contents[number].outline.items():
            objects[name] = objects[name] | {"state": objects[name]["state"] | states}
    return outline


def chunks_of(contents: Mapping[int, Contents], path: trees.Path) -> Iterator[tuple[int, Chunk]]:
    """Yields each distinct chunk of one tensor, with the number of the first piece that has it."""
    seen = set()
    for number, piece in contents.items():
        if (chunk := piece.chunks.get(path)) and chunk.offsets not in seen:
            seen.add(chunk.offsets)
            yield number, chunk


def reads_for(
    contents: Mapping[int, Contents], path: trees.Path, offsets: Offsets, target: Tensor
) -> list[tuple[int, Read]]:
    """Returns the reads that fill `target`, the block at `offsets`, each with the number of its piece."""
    reads = []
    for number, chunk in chunks_of(contents, path):
        spans = zip(offsets, target.shape, chunk.offsets, contents[number].slots[chunk.slot].shape, strict=True)
        overlap = [(max(ours, theirs), min(ours + size, theirs + length)) for ours, size, theirs, length in spans]
        if all(start < end for start, end in overlap):
            here, there = (
                tuple(start - at for (start, _), at in zip(overlap, origin, strict=True))
                for origin in (offsets, chunk.offsets)
            )
            reads.append(
                (number, Read(chunk.slot, there, block(target, here, [end - start for start, end in overlap])))
            )
    if sum(read.target.numel() for _, read in reads) != math.prod(target.shape):
        raise RuntimeError(f"The shards of {'.'.join(map(str, path[1:]))} leave gaps or overlap, and can't be joined.")
    return reads


class Builder:
    """Collects the chunks of one piece."""

    def __init__(self) -> None:
        self._chunks: dict[trees.Path, Chunk] = {}
        self._slots: dict[Any, Slot] = {}
        self._tensors: list[Tensor] = []

    def add(self, path: trees.Path, offsets: Offsets, tensor: Tensor) -> None:
        if tensor.numel():
            if (key := trees.identity(tensor)) not in self._slots:
                self._slots[key] = Slot.of(len(self._tensors), tensor)
                self._tensors.append(tensor.detach())
            self._chunks[path] = Chunk(offsets, self._slots[key].index)

    def build(self, version: Version, number: int, outline: Tree) -> Piece:
        return Piece(version, number, Contents(outline, self._chunks, list(self._slots.values())), self._tensors)


def outline_of(tree: Tree, note: Callable[[trees.Path, Tensor], Any]) -> Tree:
    """Returns a copy of the tree with meta tensors.

    `note` is called on each tensor, and returns equal keys for tied ones.
    """
    made: dict[Any, Tensor] = {}

    def placeholder(path: trees.Path, tensor: Tensor) -> Tensor:
        if tensor.is_sparse:
            return made.setdefault(id(tensor), tensor.detach().to("cpu", copy=True))
        key = note(path, tensor), tensor.shape
        return made.setdefault(key, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    outline: Tree = trees.replace(tree, Tensor, placeholder)
    return copy.deepcopy(outline, {id(tensor): tensor for tensor in made.values()})


def source_of_tree(name: str, tree: Tree) -> Source:
    """Returns an unsharded state as a source with one piece."""
    builder = Builder()

    def note(path: trees.Path, tensor: Tensor) -> Any:
        builder.add(path, (0,) * tensor.dim(), tensor)
        return trees.identity(tensor)

    piece = builder.build(Version(0, tree["step"], "", (COMMON,)), COMMON, outline_of(tree, note))

    def read(_: int, reads: Sequence[Read]) -> None:
        for part in reads:
            part.take_from(piece.tensors[part.slot])

    return Source(name, {COMMON: piece.contents}, read)
