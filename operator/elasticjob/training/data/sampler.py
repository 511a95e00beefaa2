"""Chooses a rank's samples for each step, from the committed step and the world size alone."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from elasticjob.training.data import sharing
from elasticjob.training.state import State

Batch = TypeVar("Batch")


def shares(batch: int, rank: int, world: int, micro_batch_size: int | None) -> list[range]:
    """Returns a rank's micro-batches as indices into the global batch. All get equally many, so some may be empty."""
    own, largest = range(rank, batch, world), -(-batch // world)
    count = -(-largest // (micro_batch_size or largest))
    return [own[index::count] for index in range(count)]


class Sampler:
    """A DataLoader's `batch_sampler`. It goes from the committed step to the end of the last epoch.

    Each step takes the same `global_batch_size` samples, whatever the world size. An epoch's last batch may be
    smaller, unless `drop_last` leaves it out. Training ends after `epochs` or `max_steps`, whichever comes first.
    With neither, it has one epoch. With `micro_batch_size`, iterate through `steps()`. Each `tensor_parallel_size`
    neighbouring ranks get the same samples.
    """

    def __init__(
        self,
        state: State,
        dataset_size: int,
        *,
        global_batch_size: int,
        epochs: int | None = None,
        seed: int = 0,
        micro_batch_size: int | None = None,
        max_steps: int | None = None,
        drop_last: bool = False,
        tensor_parallel_size: int = 1,
    ) -> None:
        sizes = {"dataset_size": dataset_size, "global_batch_size": global_batch_size}
        sharing.require_positive(
            **{name: size or 0 for name, size in sizes.items()}, epochs=epochs, max_steps=max_steps
        )
        sharing.require_positive(micro_batch_size=micro_batch_size, tensor_parallel_size=tensor_parallel_size)
        if drop_last and dataset_size < global_batch_size:
            raise ValueError(f"With drop_last, {dataset_size} samples give no batch of {global_batch_size}.")
        self._replica = state._replica
        self._size, self._batch_size, self._seed, self._micro = dataset_size, global_batch_size, seed, micro_batch_size
        self.steps_per_epoch = dataset_size // global_batch_size if drop_last else -(-dataset_size // global_batch_size)
        limits = [limit for limit in (epochs and epochs * self.steps_per_epoch, max_steps) if limit]
        self.total_steps = min(limits, default=self.steps_per_epoch)
        settings = (
            sizes | {"seed": seed} | ({"drop_last": True} if drop_last else {})
        )  # earlier checkpoints lack that key
        sharing.register(self._replica, settings, self.total_steps, tensor_parallel_size)
        self._micro_batch: int | None = None  # the one that `steps` gave out last
        self._loss_weight = sharing.LossWeight(self._replica, lambda: self._weight_of(-1))
        self._shuffled = -1, torch.empty(0)

    @property
    def epoch(self) -> int:
        """The epoch of the step in progress, from 0."""
        return self._replica.step // self.steps_per_epoch

    @property
    def loss_weight(self) -> float:
        """The factor for a batch's mean loss that makes DDP's average equal the mean over the global batch."""
        if self._micro and self._micro_batch is None:
            raise RuntimeError("With micro_batch_size, loop over sampler.steps(loader), and over each step's batches.")
        return self._loss_weight.give(self._weight_of(self._micro_batch or 0))

    def steps(self, loader: Iterable[Batch], ddp: DistributedDataParallel | None = None) -> Iterator[Iterator[Batch]]:
        """Yields an iterator of micro-batches for each step. With `ddp`, only the last one reduces gradients."""
        batches = iter(loader)

        def micro_batches(count: int) -> Iterator[Batch]:
            for index, batch in enumerate(itertools.islice(batches, count)):
                self._micro_batch = index
                with ddp.no_sync() if ddp and index < count - 1 else nullcontext():
                    yield batch
            self._micro_batch = None

        for step in range(self._replica.step, self.total_steps):
            yield micro_batches(len(self._shares(step)))
            if self._replica.step != step + 1 or self._micro_batch is not None:
                raise RuntimeError("Each step must use all its micro-batches, and then call state.commit() once.")

    def __iter__(self) -> Iterator[list[int]]:
        if loop := self._replica.loop:
            loop.end_set_up()
        for step in range(self._replica.step, self.total_steps):
            epoch, position = divmod(step, self.steps_per_epoch)
            start = position * self._batch_size
            batch = self._order(epoch)[start : start + self._batch_size]
            for share in self._shares(step):
                # A rank with no samples must still join the all-reduce, so it gets one with a loss weight of 0.
                yield (batch[share.start : share.stop : share.step] if share else batch[:1]).tolist()

    def __len__(self) -> int:
        """Returns the number of batches that this rank has left."""
        step, per_epoch = min(self._replica.step, self.total_steps), self.steps_per_epoch
        last_batches = self.total_steps // per_epoch - step // per_epoch
        others = self.total_steps - step - last_batches
        return others * len(self._shares(0)) + last_batches * len(self._shares(per_epoch - 1))

    def _weight_of(self, micro_batch: int) -> float:
        step = self._replica.step
        return len(self._shares(step)[micro_batch]) * sharing.place(self._replica)[1] / self._size_of(step)

    def _size_of(self, step: int) -> int:
        return min(self._batch_size, self._size - step % self.steps_per_epoch * self._batch_size)

    def _shares(self, step: int) -> list[range]:
        return shares(self._size_of(step), *sharing.place(self._replica), self._micro)

    def _order(self, epoch: int) -> torch.Tensor:
        if self._shuffled[0] != epoch:
            generator = torch.Generator().manual_seed((self._seed * 1_000_003 + epoch) % 2**63)
            self._shuffled = epoch, torch.randperm(self._size, generator=generator, device="cpu")
        return self._shuffled[1]
