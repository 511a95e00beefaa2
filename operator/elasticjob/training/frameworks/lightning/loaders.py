"""Gives Lightning the batches of a process's first virtual rank, and keeps those of the others for its step."""

import itertools
from collections.abc import Iterator
from typing import Any

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import loading
from elasticjob.training.frameworks.virtual import samplers, samples, streams
from elasticjob.training.frameworks.virtual.loader import (
    FullSizeLoader,
    IndexedLoader,
    Position,
    is_a_stream,
    shares_its_generator,
)
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.model_state import digests


class FirstBatches(FullSizeLoader):
    """Has the first rank's batch as each item."""

    latest: dict[int, list[Any]]  # all local ranks', by the batch's index. Lightning may have fetched one ahead

    def before_step(self, batches: int) -> None:
        """Checks that all ranks have a step's batches, or else end their epoch together."""

    def _keeping(self, items: Iterator[list[Any]]) -> Iterator[Any]:
        self.latest = latest = {}
        keeps = 2 if is_a_stream(self) else 1

        def keep(index: int, batches: list[Any]) -> Any:
            latest[index] = batches
            latest.pop(index - keeps, None)
            return batches[0]

        return map(keep, itertools.count(self._position()[1]), items)


def replace(loader: Any, ranks: VirtualRanks, position: Position) -> FirstBatches:
    """Returns the stand-in for the script's training DataLoader."""
    return _Streamed(loader, ranks, position) if is_a_stream(loader) else _Indexed(loader, ranks, position)


class _Indexed(IndexedLoader, FirstBatches):
    def _start(self) -> Iterator[Any]:
        return self._keeping(super()._start())


class _Streamed(FirstBatches):
    """Reads an iterable dataset. Lightning leaves it to the dataset to give each rank its share."""

    def __init__(self, loader: Any, ranks: VirtualRanks, position: Position) -> None:
        super().__init__(loader, ranks, position)
        streams.check(loader)
        self.settings = {"batch size": loader.batch_size or 0, "ranks": ranks.full_size}
        self._generator = samplers.read(loader.generator)
        self._first = self.checksums["streamed training"] = self._first_of(0)
        if ranks.full_size > 1 and self._first_of(1) == self._first:
            raise UnsupportedScript(
                "The iterable dataset does not ask for its rank as it is read",
                "Use get_rank() in its __iter__, or split_dataset_by_node",
            )

    def fingerprint(self) -> str:
        return digests.of(self._generator)

    def before_step(self, batches: int) -> None:
        self._shares.require_equal_lengths(batches + 1)  # one more shows whether the step is the epoch's last

    def _first_of(self, rank: int) -> int:
        with self._ranks.showing(rank):
            return samples.of_stream(self._original, rank, self._ranks.full_size)

    def _start(self) -> Iterator[Any]:
        ranks, (epoch, done) = self._ranks, self._position()
        if samplers.read(self._original.generator) != self._generator:
            raise shares_its_generator()
        # Lightning starts the first epoch before its hooks, and the first round starts it again after them.
        if (epoch, done) == (0, 0) and not loading.is_loading() and self._first_of(0) != self._first:
            raise streams.not_repeatable()
        for rank in ranks.local:
            with ranks.drawing(rank, is_for_training=False):
                streams.begin_epoch(rank.entry, self._original, epoch, done, self.seed)
        self._shares = streams.Shares([self._original] * len(ranks.local), ranks, done)
        return self._keeping(iter(self._shares.take, []))
