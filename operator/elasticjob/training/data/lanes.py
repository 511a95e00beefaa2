"""Splits a Stream's files into a fixed number of *lanes*, which are read side by side.

The order of the samples then does not depend on the world size, and the position in the data is one small *cursor* for
each lane.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from elasticjob.training.data.files import FileReader, Files
from elasticjob.training.model_state import digests

# (epoch, file's index in the lane, items taken from the file, reader's state, items used of the shuffle block).
# With shuffling, the first four are as of the start of the block.
Cursor = tuple[int, int, int, Any, int]
START: Cursor = 0, 0, 0, None, 0

_MOST_LANES_BY_DEFAULT = 64
_FILES_THAT_EVEN_OUT = 8
_FILES_CHECKED, _ITEMS_CHECKED = 64, 4  # these must be the same in each epoch


def default_count(files: int, batch_size: int) -> int:
    """Returns the largest number of lanes that divides the batch and gives each lane about equally many files."""
    counts = range(1, min(files, _MOST_LANES_BY_DEFAULT) + 1)
    return max(n for n in counts if batch_size % n == 0 and (files % n == 0 or files >= _FILES_THAT_EVEN_OUT * n))


def part(total: int, number: int, count: int) -> range:
    """Splits `range(total)` into `count` nearly equal ranges, and returns the one with that number."""
    return range(total * number // count, total * (number + 1) // count)


@dataclass(frozen=True)
class Order:
    """The settings that determine which items each lane has, and their order."""

    files: Files
    lanes: int
    epochs: int | None  # None for no end
    shuffle: int  # the items in a block, or 0
    seed: int

    def files_of(self, lane: int, epoch: int) -> list[int]:
        numbers = list(range(self.files.count))
        if self.shuffle:
            random.Random(f"{self.seed} {epoch}").shuffle(numbers)
        return numbers[lane :: self.lanes]


class Lane:
    """Reads one lane's items in one epoch, starting at a cursor. It is empty if the cursor is in a later epoch."""

    def __init__(self, order: Order, number: int, epoch: int, cursor: Cursor) -> None:
        self._order, self._number = order, number
        self._epoch, self._file, taken, place, used = cursor
        self._unopened = taken, place
        self._reader: FileReader | None = None
        self._block_cursor = cursor
        self._items = self._all_items(used) if self._epoch == epoch else iter(())
        self._first_items: dict[tuple[int, int], int] = {}

    def take(self, count: int) -> list[Any]:
        """Returns the next `count` items, or fewer at the end of the epoch."""
        return list(itertools.islice(self._items, count))

    def pop_first_items(self) -> dict[tuple[int, int], int]:
        """Returns the checksums of the files' first items that were read since the last call, by file and index."""
        found, self._first_items = self._first_items, {}
        return found

    @property
    def cursor(self) -> Cursor:
        return self._block_cursor if self._order.shuffle else self._reading_cursor()

    def _reading_cursor(self) -> Cursor:
        taken, place = (self._reader.taken, self._reader.place) if self._reader else self._unopened
        return self._epoch, self._file, taken, place, 0

    def _all_items(self, used: int) -> Iterator[Any]:
        items = self._items_of_epoch()
        yield from self._shuffled(items, used) if self._order.shuffle else items
        self._epoch, self._file = self._epoch + 1, 0
        self._block_cursor = self._reading_cursor()

    def _items_of_epoch(self) -> Iterator[Any]:
        for number in self._order.files_of(self._number, self._epoch)[self._file :]:
            self._reader = self._order.files.open(number, self._epoch, *self._unopened)
            is_checked = number < _FILES_CHECKED and not self._order.files.varies_by_epoch
            for item in self._reader:
                if is_checked and self._reader.taken <= _ITEMS_CHECKED:
                    self._first_items[number, self._reader.taken] = digests.of_data(item)
                yield item
            self._reader, self._unopened, self._file = None, (0, None), self._file + 1

    def _shuffled(self, items: Iterator[Any], used: int) -> Iterator[Any]:
        """Shuffles one block at a time, so that resuming has to reread only that block."""
        while True:
            epoch, file, taken, place, _ = self._reading_cursor()
            if not (block := list(itertools.islice(items, self._order.shuffle))):
                return
            random.Random(f"{self._order.seed} {self._number} {epoch} {file} {taken}").shuffle(block)
            for count, item in enumerate(block[used:], start=used + 1):
                self._block_cursor = epoch, file, taken, place, count
                yield item
            used = 0
