"""Reads one virtual rank's batches of an iterable dataset, from any place in an epoch.

A stream has no indices to replay. Whoever takes the rank over reads it again, with the same seeds for its workers, and
checks the last batch against a checksum. That is exact only if reading leaves this process's generators alone, since
dropout draws from those in between.
"""

import copy
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import counters
from elasticjob.training.frameworks.virtual import rng, samplers, stream_copies
from elasticjob.training.frameworks.virtual.ranks import Entry, VirtualRank, VirtualRanks
from elasticjob.training.frameworks.virtual.readers import AT_FIRST_BATCH, AT_ITER, AT_START, EPOCH, for_rank
from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests, generators

# In a cursor: the number, the checksum and the dataset's prior `state_dict` of each of the last two reads. Both
# frameworks read one batch ahead.
READS = "reads"
CURSOR = (EPOCH, AT_ITER, READS)


def check(loader: Any) -> None:
    """Raises `UnsupportedScript` unless new workers can read the loader's epochs as its own would."""
    samplers.check_kind(loader)
    if loader.persistent_workers:
        raise UnsupportedScript(
            "Persistent workers keep an iterable dataset's state between epochs", "Turn persistent workers off"
        )


def begin_epoch(cursor: Entry, loader: Any, epoch: int, done: int, seed: int) -> None:
    """Draws the workers' seed as a DataLoader does, unless the cursor has it. The caller must draw as that rank."""
    if cursor.get(EPOCH) == epoch:
        return
    cursor.update({EPOCH: epoch, AT_ITER: rng.read(), AT_START: {}, AT_FIRST_BATCH: None, READS: []})
    if done:  # from a checkpoint without cursors. Release 0.1 has seeded its streams so
        with generators.kept():
            generators.seed(seed, epoch, 0)
            cursor[AT_ITER] = rng.read()
    elif loader.generator is None:
        _draw_seed(None)


class _Read(NamedTuple):
    group: list[Any]
    place: Any  # the dataset's `state_dict` before it, if it has a usable one


class Stream:
    """One epoch of a DataLoader over an iterable dataset, as that rank reads it, in groups of `count` batches."""

    def __init__(self, loader: Any, rank: int, size: int, cursor: Entry, count: int = 1) -> None:
        self._loader, self._rank, self._size, self.cursor, self._count = loader, rank, size, cursor, count
        self._ahead = deque[_Read]()

    def start(self, done: int) -> "Stream":
        """Goes to the group after the first `done`.

        If seeking by the dataset's `state_dict` gives other data, it reads from the start of the epoch instead.
        """
        self.taken, self._rest = done, self._reads(0, None)
        if not done:
            return self
        _, mark, place = next((read for read in self.cursor[READS] if read[0] == done - 1), (0, None, None))
        for start, state in [(done - 1, place), (0, None)] if place else [(0, None)]:
            self._rest = self._reads(start, state)
            last = next(itertools.islice(self._rest, done - 1 - start, None), None)
            if mark is None or (last and digests.of_data(last.group) == mark):
                return self
        raise not_repeatable()

    def look_ahead(self, count: int) -> int:
        """Reads up to that many groups early, and returns how many it has."""
        self._ahead.extend(itertools.islice(self._rest, max(0, count - len(self._ahead))))
        return len(self._ahead)

    def take(self) -> list[Any]:
        """Returns the next group, or [] at the end, and brings the cursor up to date."""
        if not self.look_ahead(1):
            return []
        group, place = self._ahead.popleft()
        earlier = [read for read in self.cursor.get(READS, ()) if read[0] == self.taken - 1]
        self.cursor[READS] = [*earlier, [self.taken, digests.of_data(group), place]]
        self.taken += 1
        return group

    def first(self) -> list[Any]:
        """Reads the first group once more, and leaves the cursor alone."""
        return next((read.group for read in self._reads(0, None)), [])

    def _reads(self, start: int, place: Any) -> Iterator[_Read]:
        loader, before = self._copy_of_loader(), rng.read()
        if place:
            loader.dataset.load_state_dict(copy.deepcopy(place))
        with counters.finding_change(loader.dataset) as changed:
            batches = counters.refusing_counts(loader, iter(loader))
        for number in itertools.count(start):
            group = list(itertools.islice(batches, self._count))
            if drawn := rng.changes(before, rng.read()):
                raise UnsupportedScript(
                    f"Reading the iterable dataset draws from the {min(drawn)} generator of the training process",
                    "Give the DataLoader a worker",
                )
            if number == start or not group:
                changed += stream_copies.changes(self._loader.dataset, loader.dataset, with_empty_ones=not group)
            if changed:
                raise UnsupportedScript(f"Reading the iterable dataset changes {changed[0]}", "Use local variables")
            if not group:
                return
            yield _Read(group, place)
            is_seekable = stream_copies.is_hugging_faces(loader.dataset) and not loader.num_workers
            place, before = loader.dataset.state_dict() if is_seekable else None, rng.read()

    def _copy_of_loader(self) -> Any:
        original, generator = self._loader, torch.Generator()
        if original.generator is None:
            generator.set_state(rng.as_row(self.cursor[AT_ITER]["torch"]))
        else:
            generator.set_state(original.generator.get_state())
            for _ in range(self.cursor[EPOCH]):
                _draw_seed(generator)
        dataset = stream_copies.for_rank(original.dataset, self._rank, self._size)
        loader = object.__new__(type(original))
        vars(loader).update(vars(original), dataset=dataset, _iterator=None, in_order=True, generator=generator)
        vars(loader).update(worker_init_fn=for_rank(original.worker_init_fn, self._rank))
        return loader


class Shares:
    """The streams of a process's virtual ranks, where each rank reads a share of its own."""

    def __init__(self, loaders: Sequence[Any], ranks: VirtualRanks, done: int) -> None:
        """`loaders` has one for each local rank."""
        self._ranks, self._streams = ranks, dict[VirtualRank, Stream]()
        for rank, loader in zip(ranks.local, loaders, strict=True):
            with ranks.shown(rank):
                self._streams[rank] = Stream(loader, rank.number, ranks.full_size, rank.entry).start(done)

    def take(self) -> list[Any]:
        """Returns a batch for each local rank, or [] at the end."""
        left = self._read_ahead(1)
        return [stream.take()[0] for stream in self._streams.values()] if all(left) else []

    def require_equal_lengths(self, count: int) -> None:
        """Raises if some ranks' shares end within that many batches, and others' don't. It is a collective.

        Under stock torchrun, each rank would go on to its next epoch by itself.
        """
        own = [
            stream.taken + left for stream, left in zip(self._streams.values(), self._read_ahead(count), strict=True)
        ]
        if len({length for row in messages.gather(own) for length in row}) > 1:
            raise UnsupportedScript(
                "The ranks' shares of the iterable dataset have different lengths", "Give each the same number"
            )

    def _read_ahead(self, count: int) -> list[int]:
        left = []
        for rank, stream in self._streams.items():
            with self._ranks.shown(rank):
                left.append(stream.look_ahead(count))
        return left


def _draw_seed(generator: torch.Generator | None) -> None:
    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)


def not_repeatable() -> UnsupportedScript:
    return UnsupportedScript(
        "The iterable dataset gives other samples when it is read again, or on another rank",
        "Give it a seed, and one order of its files",
    )
