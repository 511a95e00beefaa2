"""Reads an iterable dataset as accelerate would at the full size, from any place in an epoch."""

import pickle
from collections.abc import Iterator
from typing import Any

from accelerate.utils import concatenate, find_batch_size
from transformers.trainer_utils import has_length

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import do_nothing, is_a
from elasticjob.training.frameworks.virtual import identity, samples, streams
from elasticjob.training.frameworks.virtual.loader import FullSizeLoader, Position
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.groups import messages


class StreamedLoader(FullSizeLoader):
    """Reads an iterable dataset.

    By default accelerate has rank 0 read all batches and deal them out. Here every process reads them all as rank 0,
    and they compare checksums. With `dispatch_batches` off, each rank has a reader of its own.
    """

    def __init__(self, trainer: Any, loader: Any, ranks: VirtualRanks, position: Position) -> None:
        super().__init__(loader, ranks, position)
        if not is_a(loader, "DataLoaderDispatcher", "DataLoaderShard") or getattr(loader.dataset, "_distributed", None):
            raise UnsupportedScript("The script shards its iterable dataset by itself", "Leave that to Trainer")
        streams.check(loader.base_dataloader)
        self.seed = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
        length = len(loader) if has_length(loader) else 0
        self.settings = {"batches": length, "batch size": trainer.args.train_batch_size, "ranks": ranks.full_size}
        self._is_dealt = is_a(loader, "DataLoaderDispatcher")
        if self._is_dealt:
            self._loaders = [loader.base_dataloader]
        else:
            self._loaders = [_loader_of(trainer, rank) for rank in range(ranks.full_size)]
            with ranks.showing(0):
                self.checksums["streamed training"] = samples.of_stream(self._loaders[0], 0, ranks.full_size)

    def _start(self) -> Iterator[list[Any]]:
        epoch, done = self._position()
        for loader in self._loaders:
            getattr(loader.dataset, "set_epoch", do_nothing)(epoch)
        for rank in self._ranks.local:
            with self._ranks.drawing(rank, is_for_training=False):
                streams.begin_epoch(rank.entry, self._loaders[0], epoch, done, self.seed)
        return self._dealing(done) if self._is_dealt else self._by_rank(done)

    def _by_rank(self, done: int) -> Iterator[list[Any]]:
        shares = streams.Shares([self._loaders[rank.number] for rank in self._ranks.local], self._ranks, done)
        while True:
            shares.require_equal_lengths(1)
            if not (batches := shares.take()):
                return
            yield batches

    def _dealing(self, done: int) -> Iterator[list[Any]]:
        ranks, first = self._ranks, self._ranks.local[0]
        own = pickle.dumps({name: first.entry[name] for name in streams.CURSOR})
        cursor = pickle.loads(messages.broadcast(own, 0))
        count = 1 if self._original.split_batches else ranks.full_size
        stream = streams.Stream(self._loaders[0], 0, ranks.full_size, cursor if first.number else first.entry, count)
        with ranks.showing(0):
            stream.start(done)
        while True:
            with ranks.showing(0):
                group = stream.take()
                batches = group and self._dealt(group, count, None if stream.look_ahead(1) else stream)
            if len(set(messages.gather(stream.cursor[streams.READS][-1][1] if group else None))) > 1:
                raise streams.not_repeatable()
            if not batches:
                return
            yield [batches[rank.number] for rank in ranks.local]

    def _dealt(self, batches: list[Any], count: int, ending: streams.Stream | None) -> list[Any]:
        """Returns one batch for each virtual rank.

        Uneven ones are joined and split again, and the last of an `ending` stream is padded from its first.
        """
        loader, ranks = self._original, self._ranks.full_size
        if len(batches) == ranks and len(set(map(find_batch_size, batches))) == 1:
            return batches
        if len(batches) < count and loader._drop_last:
            return []
        size, rest = divmod(sum(map(find_batch_size, batches)), ranks)
        if rest and ending and not loader._drop_last:
            batches, size = [*batches, *ending.first()], size + 1
        whole = concatenate(batches)
        return [loader.slice_fn(whole, slice(rank * size, (rank + 1) * size), rank, ranks) for rank in range(ranks)]


def _loader_of(trainer: Any, rank: int) -> Any:
    with identity.in_accelerate(process_index=rank):
        return trainer.get_train_dataloader().base_dataloader
