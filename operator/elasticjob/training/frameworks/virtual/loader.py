"""Stands in for the script's training DataLoader, and reads for all of a process's virtual ranks."""

from collections.abc import Callable, Iterator
from typing import Any

from elasticjob.training import callers
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import loader_parts
from elasticjob.training.frameworks.virtual import samplers
from elasticjob.training.frameworks.virtual.ranks import VirtualRank, VirtualRanks
from elasticjob.training.frameworks.virtual.readers import Reader
from elasticjob.training.model_state import digests

_END = object()


class FullSizeLoader:
    """Replaces the script's DataLoader, and has the length that it would have at the full size.

    Each item is a list with one batch for each of this process's virtual ranks. Iteration starts at `position()`, an
    epoch and a count of batches, without reading the earlier batches.
    """

    def __init__(self, loader: Any, ranks: VirtualRanks, position: Callable[[], tuple[int, int]]) -> None:
        samplers.check(loader, ranks.full_size)
        self._original, self._ranks, self._position = loader, ranks, position
        self._contents, inner = samplers.contents(loader), samplers.unwrapped(loader)
        self.seed = samplers.seed_of(loader)  # it is part of the state
        batches = getattr(inner.batch_sampler, "batch_sampler", inner.batch_sampler)
        size = getattr(batches, "batch_size", 0)
        self.settings = {"samples": len(inner.dataset), "batch size": size, "ranks": ranks.full_size}
        values = (holder[name] for holder, name in loader_parts.variables(inner).values())
        self._generators = [value for value in values if type(value) is not int]
        self._first_states = list(map(samplers.read, self._generators))
        ranks.update_cursors = self._note_samplers

    def fingerprint(self) -> str:
        """Returns what must be the same in every process for all to have the same order."""
        return digests.of([self.seed, self._first_states, self._contents])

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

    def _start(self) -> Iterator[Any]:
        ranks, readers = self._ranks, []
        self._require_generators()
        samplers.require_contents(self._original, self._contents)
        for rank in ranks.local:
            with ranks.drawing(rank, is_for_training=False), ranks.shown(rank):
                reader = rank.kept.setdefault(Reader, Reader(self._original, ranks, rank))
                readers.append((rank, reader.start(*self._position(), self.seed)))
        return self._in_lists(readers)

    def _in_lists(self, readers: list[tuple[VirtualRank, Iterator[Any]]]) -> Iterator[Any]:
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
            raise UnsupportedScript(
                "The training DataLoader shares its generator, as with an evaluation's", "Give it one of its own"
            )

    def _note_samplers(self) -> None:
        self._require_generators()
        for rank in self._ranks.local:
            if reader := rank.kept.get(Reader):
                reader.note_samplers()
