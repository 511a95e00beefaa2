"""Reads one virtual rank's batches of an iterable dataset, from any place in an epoch.

A stream has no indices to replay. Whoever takes the rank over reads it again, with the same seeds for its workers, and
checks the last batch against a checksum. That is exact only if reading leaves this process's generators alone, since
dropout draws from those in between.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import counters
from elasticjob.training.frameworks.virtual import rng, samplers
from elasticjob.training.frameworks.virtual.ranks import Entry
from elasticjob.training.frameworks.virtual.readers import AT_FIRST_BATCH, AT_ITER, AT_START, EPOCH, for_rank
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


class Stream:
    """One epoch of a DataLoader over an iterable dataset, as that rank reads it, in groups of `count` batches."""

    def __init__(self, loader: Any, rank: int, cursor: Entry, count: int = 1) -> None:
        self._loader, self._rank, self._cursor, self._count = loader, rank, cursor, count

    def after(self, done: int) -> Iterator[list[Any]]:
        """Returns the groups after the first `done`, and keeps the cursor up to date.

        If seeking by the dataset's `state_dict` gives other data, it reads from the start of the epoch instead.
        """
        if not done:
            return self._noting(self._reads(0, None))
        _, mark, place = next((read for read in self._cursor[READS] if read[0] == done - 1), (0, None, None))
        for start, state in [(done - 1, place), (0, None)] if place else [(0, None)]:
            reads = self._reads(start, state)
            last = next(itertools.islice(reads, done - 1 - start, None), None)
            if mark is None or (last and digests.of_data(last[1]) == mark):
                return self._noting(reads)
        raise not_repeatable()

    def first(self) -> list[Any]:
        """Reads the first group once more, and leaves the cursor alone."""
        return next((group for _, group, _ in self._reads(0, None)), [])

    def _noting(self, reads: Iterator[tuple[int, list[Any], Any]]) -> Iterator[list[Any]]:
        for number, group, place in reads:
            earlier = [read for read in self._cursor[READS] if read[0] == number - 1]
            self._cursor[READS] = [*earlier, [number, digests.of_data(group), place]]
            yield group

    def _reads(self, start: int, place: Any) -> Iterator[tuple[int, list[Any], Any]]:
        loader, before = self._copy_of_loader(), rng.read()
        if place:
            loader.dataset.load_state_dict(copy.deepcopy(place))
        with counters.finding_change(loader.dataset) as changed:
            batches = counters.refusing_counts(loader, iter(loader))
        for label in changed:
            raise UnsupportedScript(f"Starting the iterable dataset changes {label}", "Give it the epoch from a hook")
        for number in itertools.count(start):
            group = list(itertools.islice(batches, self._count))
            if drawn := rng.changes(before, rng.read()):
                raise UnsupportedScript(
                    f"Reading the iterable dataset draws from the {min(drawn)} generator of the training process",
                    "Give the DataLoader a worker",
                )
            if not group:
                return
            yield number, group, place
            place, before = loader.dataset.state_dict() if _is_seekable(loader) else None, rng.read()

    def _copy_of_loader(self) -> Any:
        original, generator = self._loader, torch.Generator()
        if original.generator is None:
            generator.set_state(rng.as_row(self._cursor[AT_ITER]["torch"]))
        else:
            generator.set_state(original.generator.get_state())
            for _ in range(self._cursor[EPOCH]):
                _draw_seed(generator)
        dataset = original.dataset
        if _is_seekable(original):
            dataset = dataset.shard(1, 0)  # a copy would share its place
            dataset.set_epoch(original.dataset.epoch)
        if split := getattr(dataset, "_distributed", None):  # by Hugging Face's split_dataset_by_node
            dataset = copy.copy(dataset)
            dataset._distributed = dataclasses.replace(split, rank=self._rank)
        loader = object.__new__(type(original))
        vars(loader).update(vars(original), dataset=dataset, _iterator=None, in_order=True, generator=generator)
        vars(loader).update(worker_init_fn=for_rank(original.worker_init_fn, self._rank))
        return loader


def _is_seekable(loader: Any) -> bool:
    """Whether the dataset is a streaming one of Hugging Face's, and is read in this process."""
    return hasattr(loader.dataset, "_ex_iterable") and not loader.num_workers


def _draw_seed(generator: torch.Generator | None) -> None:
    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)


def not_repeatable() -> UnsupportedScript:
    return UnsupportedScript(
        "The iterable dataset gives other samples when it is read again, or on another rank",
        "Give it a seed, and one order of its files",
    )
