"""Stands in for the script's training DataLoader, and reads for all of a process's virtual ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from elasticjob.training import callers
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import loader_parts
from elasticjob.training.frameworks.virtual import samplers, samples
from elasticjob.training.frameworks.virtual.ranks import VirtualRank, VirtualRanks
from elasticjob.training.frameworks.virtual.readers import Reader
from elasticjob.training.model_state import digests

Position = Callable[[], tuple[int, int]]  # it returns the epoch, and how many of its batches have been trained on

_END = object()


def is_a_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def shares_its_generator() -> UnsupportedScript:
    return UnsupportedScript(
        "The training DataLoader shares its generator, as with an evaluation's", "Give it one of its own"
    )


class FullSizeLoader(ABC):
    """Replaces the script's DataLoader, and has the length that it would have at the full size.

    Each item is a list with one batch for each of this process's virtual ranks. Iteration starts at `position()`.
    """

    seed = 0  # it is part of the state
    settings: dict[str, int]  # which a checkpoint must have been trained with

    def __init__(self, loader: Any, ranks: VirtualRanks, position: Position) -> None:
        self._original, self._ranks, self._position = loader, ranks, position
        self.checksums: dict[str, int | None] = {}  # of some samples that all processes must have loaded, by purpose
        self.other_collators: list[Any] = []  # those of the evaluations

    def fingerprint(self) -> str:
        """Returns what must be the same in every process for all to have the same order."""
        return str(self.seed)

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __iter__(self) -> Iterator[Any]:
        call = callers.script_call()
        is_a_hooks = call and call.entry == "__iter__"  # which looks at a batch
        return iter(self._original) if is_a_hooks else self._start()

    @abstractmethod
    def _start(self) -> Iterator[Any]:
        """Starts the local ranks' loaders, and returns the rest of the epoch's items."""


class IndexedLoader(FullSizeLoader):
    """Reads a dataset with an index. It gets to its position without reading the earlier batches."""

    def __init__(self, loader: Any, ranks: VirtualRanks, position: Position) -> None:
        super().__init__(loader, ranks, position)
        samplers.check(loader, ranks.full_size)
        self._contents, inner = samplers.contents(loader), samplers.unwrapped(loader)
        self.seed = samplers.seed_of(loader)
        batches = getattr(inner.batch_sampler, "batch_sampler", inner.batch_sampler)
        size = getattr(batches, "batch_size", 0)
        self.settings = {"samples": len(inner.dataset), "batch size": size, "ranks": ranks.full_size}
        if ranks.full_size > 1:
            with ranks.showing(0):
                self.checksums["training"] = samples.of_dataset(inner)
        values = (holder[name] for holder, name in loader_parts.variables(inner).values())
        self._generators = [value for value in values if type(value) is not int]
        self._first_states = list(map(samplers.read, self._generators))
        ranks.update_cursors = self._note_samplers

    def fingerprint(self) -> str:
        return digests.of([self.seed, self._first_states, self._contents])

    def _start(self) -> Iterator[Any]:
        ranks, readers = self._ranks, []
        self._require_generators()
        samplers.require_contents(self._original, self._contents)
        for rank in ranks.local:
            with ranks.drawing(rank, is_for_training=False), ranks.shown(rank):
                reader = rank.kept.setdefault(Reader, Reader(self._original, ranks, rank))
                readers.append((rank, reader.start(*self._position(), self.seed)))
        return self._in_lists(readers)

    def _in_lists(self, readers: list[tuple[VirtualRank, Iterator[Any]]]) -> Iterator[list[Any]]:
        while True:
            batches = []
            for rank, reader in readers:
                with self._ranks.drawing(rank), self._ranks.shown(rank):
                    batches.append(next(reader, _END))
            if any(batch is _END for batch in batches):
                return
            yield batches

    def _require_generators(self) -> None:
        """Raises if something else has used the loader's generator. The ranks' copies of it would not know."""
        if list(map(samplers.read, self._generators)) != self._first_states:
            raise shares_its_generator()

    def _note_samplers(self) -> None:
        self._require_generators()
        for rank in self._ranks.local:
            if reader := rank.kept.get(Reader):
                reader.note_samplers()
