"""Merges a Stream's lanes into one order of samples, and cuts that into batches.

A *row* has the next items of every lane, and as many slots (*places*) as a batch. An epoch is its rows end to end,
without the slots of lanes that have ended. So a batch is one row at first, and spans more rows as lanes end.

The position in the data is the cursors before the latest row, and how much of that row is used. A rank that resumes
reads that row again, and the row's checksums show whether the data is still the same.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from elasticjob.training.data import lanes, reading
from elasticjob.training.data.exchanges import Gatherer
from elasticjob.training.data.lanes import START, Cursor, Order
from elasticjob.training.data.reading import Summary, Taken
from elasticjob.training.groups.exchange import Message
from elasticjob.training.model_state.replica import Tree

_REMEDY = (
    "Samples would be repeated or skipped. The data must be the same whenever it is read: give any shuffling a seed, "
    "and put random augmentations into collate_fn."
)


class Batch(NamedTuple):
    """One step's samples."""

    places: list[int]  # of each sample, in its row
    own: list[Any]  # those that this rank has read
    positions: Tree  # the position in the data after this batch


class _Row(NamedTuple):
    before: list[Cursor]
    after: list[Cursor]
    checksums: list[int]  # by lane
    places: list[int]  # those that are filled
    own: dict[int, Any]  # this rank's items, by their places


class Rows:
    """Reads the rows for one rank through one round. All ranks must ask for each batch together."""

    def __init__(
        self,
        order: Order,
        batch_size: int,
        share: range,
        workers: int,
        seed: int,
        first_items: dict[tuple[int, int], int],
    ) -> None:
        """`first_items` holds the checksums of the files' first items seen so far. New ones are added to it."""
        self._order, self._batch_size, self._share, self._workers, self._seed = order, batch_size, share, workers, seed
        self._places = [lanes.part(batch_size, lane, order.lanes) for lane in range(order.lanes)]
        self._first_items, self._gatherer = first_items, Gatherer()
        self._missing = 1  # how many samples the batch in progress still lacks
        self._reader: Iterator[dict[int, Taken]] | None = None  # while its epoch has further rows
        self._read: deque[dict[int, Taken]] = deque()  # this rank's part of the coming rows
        self._agreed: deque[list[Summary]] = deque()  # all lanes' summaries of those, once they are exchanged

    def batches(self, positions: Tree) -> Iterator[Batch]:
        """Yields the batches from that position on. Release 0.1 saved only cursors, which point after a row."""
        rows, saved = self._rows(positions.get("cursors") or [START] * self._order.lanes), positions.get("row")
        row, used = next(rows, None), saved["used"] if saved else 0
        if saved and (row is None or row.checksums != saved["checksums"]) and not self._is_past_the_end(positions):
            raise ValueError(f"The Stream has read other samples than the job's last step had. {_REMEDY}")
        while row:
            places, own = list[int](), list[Any]()
            while len(places) < self._batch_size:
                self._missing = self._batch_size - len(places)
                if used == len(row.places):
                    if not (following := next(rows, None)):
                        break
                    row, used = following, 0
                taken = row.places[used : used + self._missing]
                places, used = places + taken, used + len(taken)
                own += [row.own[place] for place in taken if place in row.own]
            if not places:
                return
            yield Batch(places, own, self._positions(row, used))

    def read_ahead(self) -> Message | None:
        """Reads the next row, and returns its summaries as a message for this step's commit.

        The next step then needs no exchange of its own. The commit itself must not read, since that can fail.
        """
        if self._agreed or not self._reader:
            return None
        self._read.append(next(self._reader))
        return self._gatherer.message(self._summaries(), self._agree)

    def _is_past_the_end(self, positions: Tree) -> bool:
        """Whether the script now has fewer epochs than the job has begun."""
        return self._order.epochs is not None and _epoch_of(positions["cursors"]) >= self._order.epochs

    def _positions(self, row: _Row, used: int) -> Tree:
        epoch = _epoch_of(row.after if used == len(row.places) else row.before)
        record = {"used": used, "checksums": row.checksums, "files": self._order.files.identity, "epoch": epoch}
        return {"cursors": row.before, "row": record}

    def _rows(self, cursors: list[Cursor]) -> Iterator[_Row]:
        """Yields the rows that have items. No lane begins an epoch until all have ended the one before."""
        while self._order.epochs is None or _epoch_of(cursors) < self._order.epochs:
            epoch, has_items = _epoch_of(cursors), False
            is_whole = all(cursor == (epoch, *START[1:]) for cursor in cursors)
            for row in self._rows_of_epoch(epoch, cursors):
                cursors = row.after
                if row.places:
                    has_items = True
                    yield row
            if is_whole and not has_items:
                return

    def _rows_of_epoch(self, epoch: int, cursors: list[Cursor]) -> Iterator[_Row]:
        seed = hash((self._seed, epoch)) % 2**63
        reader = reading.read(self._order, epoch, self._batch_size, self._share, cursors, self._workers, seed)
        room = self._room(epoch, cursors)
        while room:
            if not self._agreed:  # agree at once on all the rows that the batch is sure to need
                self._read += [next(reader) for _ in range(-(-self._missing // room) - len(self._read))]
                self._agree(self._gatherer.gather(self._summaries()))
            summaries, taken = self._agreed.popleft(), self._read.popleft()
            row = _Row(
                before=cursors,
                after=[summary.cursor for summary in summaries],
                checksums=[summary.checksum for summary in summaries],
                places=[place for at, s in zip(self._places, summaries, strict=True) for place in at[: s.number]],
                own={place: item for lane in taken.values() for place, item in lane.own.items()},
            )
            cursors, room = row.after, self._room(epoch, row.after)
            self._reader = reader if room else None
            yield row
        self._read.clear()
        self._agreed.clear()

    def _room(self, epoch: int, cursors: list[Cursor]) -> int:
        """Returns how many places of the next row belong to lanes that have not ended that epoch."""
        return sum(len(at) for at, cursor in zip(self._places, cursors, strict=True) if cursor[0] == epoch)

    def _summaries(self) -> list[dict[int, tuple[Any, ...]]]:
        return [{lane: tuple(taken.summary) for lane, taken in row.items()} for row in self._read]

    def _agree(self, told: list[Any]) -> None:
        """Keeps all lanes' summaries for each row. Raises if the data differs between ranks or from earlier reads."""
        for by_rank in zip(*told, strict=True):
            agreed: dict[int, Summary] = {}
            for lane, summary in ((lane, Summary(*found)) for row in by_rank for lane, found in row.items()):
                if agreed.setdefault(lane, summary).checksum != summary.checksum:
                    raise ValueError(f"Two ranks have read different samples in lane {lane}. {_REMEDY}")
                for key, checksum in summary.first_items.items():
                    if self._first_items.setdefault(key, checksum) != checksum:
                        raise ValueError(f"File {key[0]} of the Stream begins with other samples now. {_REMEDY}")
            self._agreed.append([agreed[lane] for lane in range(self._order.lanes)])


def _epoch_of(cursors: list[Cursor]) -> int:
    return min(cursor[0] for cursor in cursors)
