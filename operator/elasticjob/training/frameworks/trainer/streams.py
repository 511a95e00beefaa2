"""Reads an iterable dataset as accelerate would at the full size, from any place in an epoch."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import concatenate, find_batch_size, recursively_apply
from transformers.trainer_utils import has_length

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import counters
from elasticjob.training.frameworks.patches import do_nothing, is_a, replaced
from elasticjob.training.frameworks.trainer.loop import Position
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests, generators

_ALL = "all"  # the name of the one reader for all ranks. Other readers are named by their rank


class _Turn(NamedTuple):
    """One reader's batches for one micro-batch step, with their checksum (`mark`)."""

    batches: list[Any]
    mark: int
    place: Any  # the dataset's `state_dict` before these batches, if it has a usable one


class StreamedLoader:
    """`FullSizeLoader` for an iterable dataset.

    By default accelerate has rank 0 read all batches and deal them out, and here every process reads them all. With
    `dispatch_batches` off, each rank has a reader of its own. The ranks compare checksums of what they read, with each
    other's and with those from before a change, since data that comes in another order would be repeated or skipped.
    """

    def __init__(self, trainer: Any, loader: Any, ranks: VirtualRanks, position: Position) -> None:
        self._ranks, full_size = ranks, ranks.full_size
        if not is_a(loader, "DataLoaderDispatcher", "DataLoaderShard") or getattr(loader.dataset, "_distributed", None):
            raise UnsupportedScript("The script shards its iterable dataset by itself", "Leave that to Trainer")
        self._original, self._full_size, self._position = loader, full_size, position
        self._length = len(loader) if has_length(loader) else None
        self.seed: int = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
        self.settings = {"batches": self._length or 0, "batch size": trainer.args.train_batch_size, "ranks": full_size}
        if is_a(loader, "DataLoaderDispatcher"):
            self._loaders = {_ALL: loader.base_dataloader}
        else:
            self._loaders = {str(rank): _loader_of(trainer, rank) for rank in range(full_size)}

    def fingerprint(self) -> str:
        return str(self.seed)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the dataset has no length")
        return self._length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __iter__(self) -> Iterator[list[Any]]:
        position, ranks = self._position, [rank.number for rank in self._ranks.local]
        self._draw_seeds()
        names = [_ALL] if _ALL in self._loaders else list(map(str, ranks))
        readers = {name: self._resumed(name) for name in names}
        while True:
            own = {name: turn for name, reader in readers.items() if (turn := next(reader, None))}
            rows = messages.gather({name: turn[1:] for name, turn in own.items()})
            told = {name: details for row in rows for name, details in row.items()}
            if _ALL in told and len({row.get(_ALL, [None])[0] for row in rows}) > 1:
                raise _not_repeatable()
            if told.keys() != self._loaders.keys():
                return
            position.marks, position.places = ({name: told[name][at] for name in told} for at in (0, 1))
            yield [own[_ALL].batches[rank] for rank in ranks] if _ALL in own else [own[n].batches[0] for n in names]

    def _draw_seeds(self) -> None:
        """Draws what each rank's DataLoader draws for its workers as an epoch begins. Dropout draws next."""
        position, loader = self._position, self._original.base_dataloader
        if not (position.batch or loader.generator or (loader.persistent_workers and position.epoch)):
            for rank in self._ranks.local:
                with self._ranks.drawing(rank, is_for_training=False):
                    torch.empty((), dtype=torch.int64).random_()

    def _resumed(self, name: str) -> Iterator[_Turn]:
        """Returns a reader at the saved position, after rereading the last turn to verify its checksum.

        If seeking by the dataset's `state_dict` gives other data, it reads from the start of the epoch instead.
        """
        done, marks, places = self._position.batch, self._position.marks, self._position.places
        if not done:
            return self._turns(name, 0, None)
        for place in [places[name], None] if places.get(name) else [None]:
            turns = self._turns(name, done - 1 if place else 0, place)
            last = next(itertools.islice(turns, 0 if place else done - 1, None), None)
            if name not in marks or (last and last.mark == marks[name]):
                return turns
        raise _not_repeatable()

    def _turns(self, name: str, start: int, place: Any) -> Iterator[_Turn]:
        count = self._full_size if name == _ALL and not self._original.split_batches else 1
        groups = self._groups(name, count, start, place)
        group = next(groups, None)
        while group:
            (batches, before), group = group, next(groups, None)
            if name == _ALL and not (batches := self._dealt(batches, count, is_last=group is None)):
                return
            tensors: list[Any] = []
            recursively_apply(tensors.append, batches)
            yield _Turn(batches, digests.checksum(tensors), before)

    def _groups(self, name: str, count: int, start: int, place: Any) -> Iterator[tuple[list[Any], Any]]:
        """Yields the loader's batches, `count` at a time.

        RNGs are seeded by position, so all processes read the same.
        """
        loader, epoch = copy.copy(self._loaders[name]), self._position.epoch
        is_seekable = hasattr(loader.dataset, "_ex_iterable") and not loader.num_workers
        dataset = loader.dataset.shard(1, 0) if is_seekable else loader.dataset  # a copy would share its place
        vars(loader).update(dataset=dataset, _iterator=None, persistent_workers=False, in_order=True, generator=None)
        getattr(dataset, "set_epoch", do_nothing)(epoch)
        if place:
            dataset.load_state_dict(copy.deepcopy(place))
        batches = None
        for number in itertools.count(start):
            with generators.kept():
                generators.seed(self.seed, epoch, number)
                batches = counters.refusing_counts(loader, iter(loader)) if batches is None else batches
                group = list(itertools.islice(batches, count))
            if not group:
                return
            yield group, place
            place = dataset.state_dict() if is_seekable else None

    def _dealt(self, batches: list[Any], count: int, is_last: bool) -> list[Any]:
        """Returns one batch for each virtual rank.

        Uneven ones are joined and split again, and the last is padded from the first.
        """
        loader, ranks = self._original, self._full_size
        if len(batches) == ranks and len(set(map(find_batch_size, batches))) == 1:
            return batches
        if len(batches) < count and loader._drop_last:
            return []
        size, rest = divmod(sum(map(find_batch_size, batches)), ranks)
        if rest and is_last and not loader._drop_last:
            first, _ = next(self._groups(_ALL, count, 0, None))
            batches, size = [*batches, *first], size + 1
        whole = concatenate(batches)
        return [loader.slice_fn(whole, slice(rank * size, (rank + 1) * size), rank, ranks) for rank in range(ranks)]


def _loader_of(trainer: Any, rank: int) -> Any:
    with replaced(PartialState(), process_index=rank), replaced(AcceleratorState(), process_index=rank):
        return trainer.get_train_dataloader().base_dataloader


def _not_repeatable() -> UnsupportedScript:
    return UnsupportedScript(
        "The iterable dataset gives other samples when it is read again, or on another rank",
        "Give it a seed, and one order of its files",
    )
