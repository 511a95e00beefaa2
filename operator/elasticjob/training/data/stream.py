"""Makes batches from data that has no index. A step's samples depend only on the committed cursors."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from elasticjob.training.data import exchanges, sharing
from elasticjob.training.data import lanes as lane_rules
from elasticjob.training.data.files import Files
from elasticjob.training.data.lanes import Order
from elasticjob.training.data.rows import Rows
from elasticjob.training.state import State


class Stream(IterableDataset[Any]):
    """Takes the place of both the Sampler and the DataLoader. It goes from the committed step to the end of the data.

    `data` is a list of files, of which `read` gives the samples of one. Or it is a streaming dataset of Hugging Face's,
    or any other iterable. Each step takes the same `global_batch_size` samples whatever the world size, and only the
    last may have fewer. Training ends after `epochs` or `max_steps`, whichever comes first. With neither, it has one
    epoch. With `micro_batch_size`, iterate through `steps()`.
    """

    def __init__(
        self,
        state: State,
        data: Iterable[Any],
        read: Callable[[Any], Iterable[Any]] | None = None,
        *,
        global_batch_size: int,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: int = 0,
        seed: int = 0,
        lanes: int | None = None,
        micro_batch_size: int | None = None,
        tensor_parallel_size: int = 1,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
    ) -> None:
        sharing.require_positive(
            global_batch_size=global_batch_size or 0, epochs=epochs, max_steps=max_steps, lanes=lanes
        )
        sharing.require_positive(micro_batch_size=micro_batch_size, tensor_parallel_size=tensor_parallel_size)
        if shuffle is True or not isinstance(shuffle, int) or shuffle < 0:
            raise ValueError(f"shuffle is how many samples are shuffled together, such as 1000, and not {shuffle!r}")
        files = Files(data, read)
        self.lanes = lanes or lane_rules.default_count(files.count, global_batch_size)
        if self.lanes > min(files.count, global_batch_size):
            raise ValueError(f"{lanes} lanes need as many files, and as large a batch. There are {files.count} files.")
        self._order = Order(files, self.lanes, epochs or (None if max_steps else 1), shuffle, seed)
        self._replica, self._batch_size, self._micro = state._replica, global_batch_size, micro_batch_size
        self._workers, self._collate = num_workers, collate_fn
        self._weight: float | None = None
        self._filler: list[Any] = []
        self._first_items: dict[tuple[int, int], int] = {}
        settings = {"files": files.count, "file_names": files.fingerprint, "global_batch_size": global_batch_size}
        self._settings = settings | {"lanes": self.lanes, "shuffle": shuffle, "seed": seed}
        sharing.register(self._replica, self._settings, max_steps, tensor_parallel_size)
        self._loss_weight = sharing.LossWeight(self._replica, lambda: self._weight)

    @property
    def epoch(self) -> int:
        """The epoch that the data was in at the last commit, from 0."""
        positions = self._replica.positions
        return int(
            positions["row"]["epoch"] if "row" in positions else min(c[0] for c in positions.get("cursors", [[0]]))
        )

    @property
    def loss_weight(self) -> float:
        """The factor for a batch's mean loss that makes the ranks' average equal the mean over the global batch."""
        if self._weight is None:
            raise RuntimeError("loss_weight is that of the latest batch, and the Stream has given none.")
        return self._loss_weight.give(self._weight)

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info():
            raise RuntimeError(
                "A Stream runs its own DataLoader. Give it num_workers, and loop over the Stream itself."
            )
        if self._micro:
            raise RuntimeError("With micro_batch_size, loop over stream.steps(), and over each step's batches.")
        return itertools.chain.from_iterable(self.steps())

    def steps(self, ddp: DistributedDataParallel | None = None) -> Iterator[Iterator[Any]]:
        """Yields an iterator of micro-batches for each step. With `ddp`, only the last one reduces gradients."""
        replica, (rank, world) = self._replica, sharing.place(self._replica)
        self._require_the_same_data()
        shares = [lane_rules.part(self._batch_size, other, world) for other in range(world)]
        seed = hash((self._order.seed, replica.step, rank)) % 2**63
        rows = Rows(self._order, self._batch_size, shares[rank], self._workers, seed, self._first_items)
        batches = rows.batches(replica.positions)
        if replica.loop:
            replica.loop.end_set_up()
        for step in itertools.takewhile(lambda step: step < (replica.total or step + 1), itertools.count(replica.step)):
            if not (batch := next(batches, None)):
                return
            items, largest = exchanges.even_out(batch.own, batch.places, shares, rank, replica.ranks_a_sample)
            count, weight = -(-largest // (self._micro or largest)), world / len(batch.places)
            replica.coming |= batch.positions
            if replica.loop and world > 1 and step + 1 != replica.total:
                replica.loop.send_at_commit(rows.read_ahead())
            yield (micro_batches := self._micro_batches([items[at::count] for at in range(count)], weight, ddp))
            if replica.step != step + 1 or list(micro_batches):
                raise RuntimeError("Each step must use all its batches, and then call state.commit() once.")

    def _micro_batches(self, batches: list[list[Any]], weight: float, ddp: Any) -> Iterator[Any]:
        for number, items in enumerate(batches, start=1):
            self._weight, self._filler = (
                len(items) * weight,
                items[:1] or self._filler or self._order.files.first_item(),
            )
            with ddp.no_sync() if ddp and number < len(batches) else nullcontext():
                # A rank with no samples must still join the all-reduce, so it gets one with a loss weight of 0.
                yield self._collate(items or self._filler)

    def _require_the_same_data(self) -> None:
        """Raises unless all ranks have the same settings and files, and those are the files of the steps so far."""
        identity = self._order.files.identity
        own = self._settings, identity
        if any(other != own for other in exchanges.Gatherer().gather(own)):
            raise ValueError("The ranks have different Streams. Give all the same files, in one order, as by sorted().")
        if self._replica.positions.get("row", {}).get("files", identity) != identity:
            raise ValueError(
                f"The job took its {self._replica.step} steps on other files, or on these in another order. Samples "
                "would be repeated or skipped. Restore those files, or start afresh in another checkpoint_dir."
            )
