"""Reads the batches of the virtual ranks, which are the ranks of a run at the full size, on fewer processes."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import counters
from elasticjob.training.frameworks.patches import is_a, package_of, require
from elasticjob.training.model_state import generators


def local_virtual_ranks(full_size: int) -> range:
    """Returns the virtual ranks whose batches this process trains on."""
    return range(dist.get_rank(), full_size, dist.get_world_size())


def reshard(sampler: Any, rank: int, size: int) -> None:
    """Reinitializes a DistributedSampler for another rank and world size."""
    DistributedSampler.__init__(sampler, sampler.dataset, size, rank, sampler.shuffle, sampler.seed, sampler.drop_last)


class FullSizeLoader:
    """Replaces the script's DataLoader, and has the length that it would have at the full size.

    Each item is a list with one batch for each of this process's virtual ranks. Iteration starts at `position()`, an
    epoch and a count of batches, without reading the earlier batches.
    """

    def __init__(
        self, loader: Any, full_size: int, position: Callable[[], tuple[int, int]], sets_epoch: bool = True
    ) -> None:
        """`sets_epoch` says whether the framework tells a plain DistributedSampler the epoch."""
        self._sets_epoch = sets_epoch
        self._original, self._full_size, self._position = loader, full_size, position
        is_accelerates = type(loader).__name__ == "DataLoaderShard" and package_of(type(loader)) == "accelerate"
        plain = loader.base_dataloader if is_accelerates else loader
        self._shard, self._batches = _batch_samplers(plain, full_size)
        sampler: Any = self._batches.sampler
        self.seed: int = getattr(sampler, "initial_seed", getattr(sampler, "seed", 0))  # it is part of the state
        self.settings = {"samples": len(plain.dataset), "batch size": self._batches.batch_size, "ranks": full_size}
        self._loader = copy.copy(plain)
        vars(self._loader).update(batch_sampler=_Calling(self._indices), _iterator=None, in_order=True)
        if plain.num_workers:
            self._loader.collate_fn = counters.CollatorInWorker(plain.collate_fn)

    def __len__(self) -> int:
        return len(self._original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __iter__(self) -> Iterator[Any]:
        with nullcontext() if self._draws_a_seed() else generators.kept():
            batches = counters.refusing_counts(self._loader, iter(self._loader))
        if self._loader.num_workers and self._position() == (0, 0):  # a worker's count shows in its second batch
            batches = itertools.chain(list(itertools.islice(batches, self._loader.num_workers + 1)), batches)
        count = len(local_virtual_ranks(self._full_size))
        while items := list(itertools.islice(batches, count)):
            yield items

    def _draws_a_seed(self) -> bool:
        """Whether starting the DataLoader may advance the RNG state, as it does in a plain run at an epoch's start."""
        return self._position()[1] == 0

    def _indices(self) -> Iterator[list[int]]:
        epoch, start = self._position()
        by_rank = [self._indices_of(rank, epoch) for rank in local_virtual_ranks(self._full_size)]
        return itertools.chain.from_iterable(itertools.islice(zip(*by_rank, strict=True), start, None))

    def _indices_of(self, rank: int, epoch: int) -> Iterable[list[int]]:
        """Returns one virtual rank's batches of indices, from copies of the script's own samplers."""
        batches = copy.copy(self._batches)
        sampler = batches.sampler = copy.copy(batches.sampler)
        if self._shard is None and not self._sets_epoch:
            epoch = getattr(sampler, "epoch", epoch)
        vars(sampler).update(epoch=epoch, seed=self.seed, initial_seed=self.seed, generator=None)
        if self._shard is None:
            if isinstance(sampler, DistributedSampler):
                reshard(sampler, rank, self._full_size)
                sampler.set_epoch(epoch)
            return batches
        shard: Iterable[list[int]] = copy.copy(self._shard)
        vars(shard).update(batch_sampler=batches, process_index=rank)
        return shard


class _Calling:
    """An iterable that calls a function for each iterator, as a DataLoader with persistent workers needs."""

    def __init__(self, function: Callable[[], Iterator[list[int]]]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[list[int]]:
        return self._function()


def _batch_samplers(loader: Any, full_size: int) -> tuple[Any, BatchSampler]:
    """Returns accelerate's BatchSamplerShard, if the loader has one, and the underlying batch sampler.

    Raises `UnsupportedScript` unless the loader's order depends only on a seed and the epoch.
    """
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        raise UnsupportedScript(
            "Under Lightning, an iterable dataset can't be resharded", "Use a dataset with an index"
        )
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise UnsupportedScript(f"The training data comes from a {type(loader).__name__}", "Use one plain DataLoader")
    batches: Any = loader.batch_sampler
    shard, batches = (batches, batches.batch_sampler) if is_a(batches, "BatchSamplerShard") else (None, batches)
    if shard and not (shard.even_batches or shard.drop_last):
        raise UnsupportedScript("With even_batches off, the ranks take unequal numbers of steps", "Turn it on")
    sampler = batches.sampler if type(batches) is BatchSampler else batches
    if type(sampler) is DistributedSampler and shard is None and sampler.num_replicas == full_size:
        return None, batches
    is_repeatable = type(sampler) is SequentialSampler or type(sampler).__name__ == "SeedableRandomSampler"
    if is_repeatable and (shard or full_size == 1):
        require(
            sampler, [] if type(sampler) is SequentialSampler else ["epoch", "initial_seed"], "accelerate's sampler"
        )
        require(shard, ["process_index", "batch_sampler"] if shard else [], "accelerate's BatchSamplerShard")
        return shard, batches
    raise UnsupportedScript(
        f"The batches of the sampler {type(sampler).__name__} can't be worked out for {full_size} ranks",
        "Use the framework's default sampler",
    )
