"""Batches from data that has no index. A step's samples follow from the committed cursors alone."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from elasticjob.training.data import lanes as lane_rules
from elasticjob.training.data import reading, sharing
from elasticjob.training.data.files import Files
from elasticjob.training.data.lanes import START, Cursor, Order
from elasticjob.training.groups import messages
from elasticjob.training.state import State

_USUAL_BYTES = 256


class Stream(IterableDataset[Any]):
    """Takes the place of both the Sampler and the DataLoader. It goes from the committed step to the end of the data.

    `data` is a list of files, of which `read` gives the samples of one. Or it is a streaming dataset of Hugging Face's,
    or any other iterable. Each step takes the same `global_batch_size` samples whatever the world size, or fewer once
    some lanes have ended. Training ends after `epochs` or `max_steps`, whichever comes first. With neither, it has one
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
        self._message_bytes = _USUAL_BYTES
        settings = {"files": files.count, "file_names": files.fingerprint, "global_batch_size": global_batch_size}
        self._settings = settings | {"lanes": self.lanes, "shuffle": shuffle, "seed": seed}
        sharing.register(self._replica, self._settings, max_steps, tensor_parallel_size)

    @property
    def epoch(self) -> int:
        """The earliest epoch that some lane was in at the last commit, from 0."""
        return min(cursor[0] for cursor in self._cursors)

    @property
    def loss_weight(self) -> float:
        """Multiply a batch's mean loss by this. The ranks' average is then the mean over the global batch."""
        self._replica.interrupt_if_due()
        if self._weight is None:
            raise RuntimeError("loss_weight is that of the latest batch, and the Stream has given none.")
        return self._weight

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info():
            raise RuntimeError(
                "A Stream runs its own DataLoader. Give it num_workers, and loop over the Stream itself."
            )
        if self._micro:
            raise RuntimeError("With micro_batch_size, loop over stream.steps(), and over each step's batches.")
        return itertools.chain.from_iterable(self.steps())

    def steps(self, ddp: DistributedDataParallel | None = None) -> Iterator[Iterator[Any]]:
        """For each step, its micro-batches. Given `ddp`, gradients are reduced only after the last of them."""
        replica, (rank, world) = self._replica, sharing.place(self._replica)
        self._message_bytes = _USUAL_BYTES  # as on a newcomer
        self._require_the_same_settings()
        shares = [lane_rules.part(self._batch_size, other, world) for other in range(world)]
        seed = hash((self._order.seed, replica.step, rank)) % 2**63
        taken = reading.read(self._order, self._batch_size, shares[rank], self._cursors, self._workers, seed)
        replica.end_set_up()
        for step in itertools.takewhile(lambda step: step < (replica.total or step + 1), itertools.count(replica.step)):
            own = next(taken)
            is_filled, cursors = self._agree(own)
            if not (total := sum(is_filled)):
                return
            largest = max(sum(is_filled[share.start : share.stop]) for share in shares)
            items = [item for lane in sorted(own) for item in own[lane].own]
            count = -(-largest // (self._micro or largest))
            replica.coming["cursors"] = cursors
            yield (batches := self._micro_batches([items[at::count] for at in range(count)], world / total, ddp))
            if replica.step != step + 1 or list(batches):
                raise RuntimeError("Each step must use all its batches, and then call state.commit() once.")

    @property
    def _cursors(self) -> list[Cursor]:
        return self._replica.positions.get("cursors") or [START] * self.lanes

    def _micro_batches(self, batches: list[list[Any]], weight: float, ddp: Any) -> Iterator[Any]:
        for number, items in enumerate(batches, start=1):
            self._weight, self._filler = (
                len(items) * weight,
                items[:1] or self._filler or self._order.files.first_item(),
            )
            with ddp.no_sync() if ddp and number < len(batches) else nullcontext():
                # An empty share still has to take part in the reduction. Its sample weighs nothing.
                yield self._collate(items or self._filler)

    def _agree(self, own: dict[int, reading.Taken]) -> tuple[list[bool], list[Cursor]]:
        """For each place in the batch, whether its lane has filled it. And each lane's cursor after this step."""
        rows = self._gather({lane: taken[:2] for lane, taken in own.items()})
        agreed = {lane: told for row in rows for lane, told in row.items()}
        if odd := [lane for row in rows for lane, (number, _) in row.items() if number != agreed[lane][0]]:
            raise RuntimeError(f"Two ranks have read different samples in lane {odd[0]}. All must have the same data.")
        sizes = [len(lane_rules.part(self._batch_size, lane, self.lanes)) for lane in range(self.lanes)]
        is_filled = [at < agreed[lane][0] for lane, size in enumerate(sizes) for at in range(size)]
        return is_filled, [agreed[lane][1] for lane in range(self.lanes)]

    def _require_the_same_settings(self) -> None:
        if any(settings != self._settings for settings in self._gather(self._settings)):
            raise ValueError("The ranks have different Streams. Give all the same files, in one order, as by sorted().")

    def _gather(self, own: Any) -> list[Any]:
        """It leaves room for what the longest message so far has needed, so that one collective will do."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return [own]
        rows = messages.gather_bytes(pickle.dumps(own), self._message_bytes)
        self._message_bytes = max(self._message_bytes, 64 + max(map(len, rows)))
        return list(map(pickle.loads, rows))
