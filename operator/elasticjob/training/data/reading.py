"""Reads one rank's share of each row from a Stream's lanes, in DataLoader workers if it has any."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from elasticjob.training.compat import functions
from elasticjob.training.data import lanes
from elasticjob.training.data.lanes import Cursor, Lane, Order
from elasticjob.training.model_state import digests


class Summary(NamedTuple):
    """What every rank must know about the items that one lane contributes to one row."""

    number: int  # of items, for all ranks together
    checksum: int
    cursor: Cursor  # after them
    first_items: dict[tuple[int, int], int]  # as `Lane.pop_first_items` returns them


class Taken(NamedTuple):
    """The items that one lane contributes to one row."""

    summary: Summary
    own: dict[int, Any]  # the items that are this rank's, by their places in the row


def read(
    order: Order, epoch: int, batch_size: int, share: range, cursors: Sequence[Cursor], workers: int, seed: int
) -> Iterator[dict[int, Taken]]:
    """Yields each row's items by lane, for the lanes that overlap `share`. After the epoch, it yields empty rows."""
    places = (lanes.part(batch_size, lane, order.lanes) for lane in range(order.lanes))
    own = {lane: at for lane, at in enumerate(places) if at.start < share.stop and share.start < at.stop}
    dataset, workers = _Lanes(order, epoch, own, share, cursors), min(workers, len(own))
    # Its own generator keeps the DataLoader from advancing the script's RNG state.
    options: dict[str, Any] = {"collate_fn": _unchanged, "generator": torch.Generator().manual_seed(seed)}
    results = iter(DataLoader(dataset, batch_size=None, num_workers=workers, **options))
    while True:
        yield {lane: taken for result in itertools.islice(results, workers or 1) for lane, taken in result.items()}


class _Lanes(IterableDataset[dict[int, Taken]]):
    """A dataset that divides the lanes among the DataLoader workers, so that no item is read twice in one rank."""

    def __init__(
        self, order: Order, epoch: int, places: dict[int, range], share: range, cursors: Sequence[Cursor]
    ) -> None:
        self._order, self._epoch, self._places, self._share, self._cursors = order, epoch, places, share, cursors

    def __iter__(self) -> Iterator[dict[int, Taken]]:
        numbers = list(self._places)
        if info := get_worker_info():
            numbers = numbers[info.id :: info.num_workers]
            functions.hide_worker_info()  # or a dataset would split each file among the workers once more
        open_lanes = {number: Lane(self._order, number, self._epoch, self._cursors[number]) for number in numbers}
        while True:
            yield {number: self._take(lane, self._places[number]) for number, lane in open_lanes.items()}

    def _take(self, lane: Lane, places: range) -> Taken:
        items = lane.take(len(places))
        summary = Summary(len(items), digests.of_data(items), lane.cursor, lane.pop_first_items())
        return Taken(summary, {at: item for at, item in zip(places, items, strict=False) if at in self._share})


def _unchanged(result: Any) -> Any:
    return result
