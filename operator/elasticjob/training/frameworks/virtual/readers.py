"""Reads one virtual rank's batches as its own DataLoader would, from any place in an epoch.

Its *cursor* is a part of its entry. Whoever takes the rank over replays the epoch's indices from there, and checks them
against a checksum. No sample is read for that.
"""

import functools
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import counters, loader_parts
from elasticjob.training.frameworks.virtual import rng, samplers
from elasticjob.training.frameworks.virtual.ranks import Entry, VirtualRank, VirtualRanks
from elasticjob.training.frameworks.virtual.workers import Worker

# The fields of a cursor. The RNG states are from just before the event.
EPOCH = "epoch"
AT_ITER, AT_FIRST_BATCH = "at iter", "at first batch"  # when the loader was started, and first asked its sampler
AHEAD = "ahead"  # when the batch was read that accelerate holds back
AT_START, LATEST = "at start", "latest"  # the samplers' values that differ from the script's, then and now
CHECKSUM = "checksum"  # of the epoch's indices so far
WORKER = "worker {}"  # its RNG states after its last batch
WORKERS_SINCE = "workers since"  # the epoch in which persistent workers were started
WORKERS_AT_START = "workers at start"  # their RNG states as the epoch began

_END: Any = object()


class Reader:
    """Reads for one virtual rank in one round. The caller must have it draw as that rank."""

    def __init__(self, original: Any, ranks: VirtualRanks, rank: VirtualRank) -> None:
        self._original, self._ranks, self._rank, self._entry = original, ranks, rank, rank.entry
        self._reads_ahead = samplers.unwrapped(original) is not original
        self._loader: Any = None  # it lasts if its workers do
        self._copy: Any = None  # of the loader, for one epoch
        self._contents: dict[str, Any] = {}
        self._variables: dict[str, tuple[dict[str, Any], str]] = {}
        self._drawn: set[str] = set()  # the generators that reading has drawn from in this process

    def start(self, epoch: int, done: int, seed: int) -> Iterator[Any]:
        """Starts the loader, and returns the epoch's batches after the first `done`."""
        entry, self._done = self._entry, done
        if self._variables:  # of the last epoch
            self.note_samplers()
            samplers.require_contents(self._copy, self._contents, of_a_copy=True)
        is_known = entry.get(EPOCH) == epoch
        self._copy = samplers.copy_for(self._original, self._rank.number, seed)
        self._variables = loader_parts.variables(self._copy)
        self._base = {path: samplers.read(holder[name]) for path, (holder, name) in self._variables.items()}
        self._contents = samplers.contents(self._copy, of_a_copy=True)
        if not is_known:
            # What the framework or a hook has set since, such as the epoch, wins over what the last epoch has left.
            carried = {p: now for p, (base, now) in entry.get(LATEST, {}).items() if self._base.get(p) == base}
            entry.update({EPOCH: epoch, AT_START: carried, AT_ITER: rng.read(), AT_FIRST_BATCH: None, AHEAD: {}})
            entry[CHECKSUM] = None  # until a batch is used. A checkpoint of the framework's own has none
            if WORKERS_SINCE in entry:
                entry[WORKERS_AT_START] = _workers_in(entry)
        loader_parts.restore(self._copy, samplers.as_order(entry[AT_START]))
        self._checksums = deque[int]()  # after each batch that has been ordered and not yet used
        with rng.replaying(entry[AT_ITER]) if is_known or done else nullcontext():
            batches = self._start_loader(epoch, is_known)
        return self._batches(batches)

    def note_samplers(self) -> None:
        """Records the samplers' counters and generators, from which the next epoch goes on."""
        if self._variables:
            now = {path: samplers.read(holder[name]) for path, (holder, name) in self._variables.items()}
            self._entry[LATEST] = {p: (self._base[p], value) for p, value in now.items() if value != self._base[p]}

    def _start_loader(self, epoch: int, is_known: bool) -> Iterator[Any]:
        entry, own = self._entry, samplers.unwrapped(self._copy)
        self._sampler, count, self._placeholders = own.batch_sampler, own.num_workers, 0
        if self._loader is None or not own.persistent_workers:
            self._loader = object.__new__(type(own))
            space = vars(self._loader)
            space.update(vars(own), batch_sampler=_Calling(self._start_sampler), _iterator=None, in_order=True)
            if count:
                if not (is_known or own.persistent_workers):
                    entry.update({WORKER.format(number): {} for number in range(count)})
                if own.persistent_workers and entry.setdefault(WORKERS_SINCE, epoch) != epoch:
                    space["generator"] = torch.Generator()  # their seed has been drawn already
                self._placeholders = self._done % count  # so that each batch goes to the worker that it always would
                saved = [entry.get(WORKER.format(number), {}) for number in range(count)]
                collate = counters.CollatorInWorker(own.collate_fn)
                init = for_rank(own.worker_init_fn, self._rank.number)
                worker = Worker(init, collate, saved, self._placeholders, own.persistent_workers)
                space.update(worker_init_fn=worker.start, collate_fn=worker.collate)
        batches: Iterator[Any] = iter(self._loader)
        return batches

    def _start_sampler(self) -> Iterator[Any]:
        return self._indices(iter(self._sampler))

    def _indices(self, sampler: Iterator[Any]) -> Iterator[Any]:
        checksum, entry = 0, self._entry
        for number in itertools.count():
            if (indices := self._next_indices(sampler, number)) is _END:
                break
            checksum = zlib.crc32(repr(indices).encode(), checksum)
            if number == self._done - 1 and entry[CHECKSUM] not in (None, checksum):
                raise _not_repeatable()
            if number >= self._done:
                self._checksums.append(checksum)
            if number >= self._done - self._placeholders:
                yield indices
        samplers.require_contents(self._copy, self._contents, of_a_copy=True)
        if number < self._done and entry[CHECKSUM] is not None:
            raise _not_repeatable()

    def _next_indices(self, sampler: Iterator[Any], number: int) -> Any:
        """Asks the sampler. Only its first answer may draw from a global generator, which dropout may share."""
        entry = self._entry
        if number.bit_count() > 1:  # the checks are costly, so they come at 0, 1, 2, 4 and so on
            return next(sampler, _END)
        replays = not number and entry[AT_FIRST_BATCH]
        with (
            rng.replaying(entry[AT_FIRST_BATCH]) if replays else nullcontext(),
            counters.finding_change(*samplers.own_samplers(self._original)) as shared,  # by all copies
        ):
            before, indices = rng.read(), next(sampler, _END)
            drawn = rng.changes(before, rng.read())
        for label in shared:
            raise samplers.changes(label)
        if number and drawn:
            raise UnsupportedScript("The sampler draws from a global generator as it goes", "Give it one of its own")
        if not number:
            entry[AT_FIRST_BATCH] = before
            self._ranks.note_training_draws(*drawn)
        samplers.require_contents(self._copy, self._contents, of_a_copy=True)
        return indices

    def _batches(self, read: Iterator[Any]) -> Iterator[Any]:
        reports = deque[rng.States]()
        count = self._loader.num_workers

        def without_reports(pairs: Iterator[Any]) -> Iterator[Any]:
            for batch, report in itertools.islice(pairs, self._placeholders, None):
                reports.append(report)
                yield batch

        batches = counters.refusing_counts(samplers.unwrapped(self._copy), without_reports(read) if count else read)
        if count and (self._entry[EPOCH], self._done) == (0, 0):  # a worker's count shows in its second batch
            batches = itertools.chain(list(itertools.islice(batches, count + 1)), batches)
        for number, batch in enumerate(self._ahead(batches) if self._reads_ahead else batches, self._done):
            self._entry[CHECKSUM] = self._checksums.popleft()
            if count and (report := reports.popleft()):
                name = WORKER.format(number % count)
                self._entry[name] = self._entry.get(name, {}) | report
                self._ranks.note_training_draws("torch")  # which has given the workers their seeds
            yield batch

    def _ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Reads one batch ahead, as accelerate does. That decides which random numbers a collator gets."""
        replay: AbstractContextManager[None] = rng.replaying(self._entry[AHEAD]) if self._done else nullcontext()
        with replay:
            current = next(batches, _END)
        for number in itertools.count(1):
            if current is _END:
                return
            is_watched = number.bit_count() == 1
            before, following = rng.read() if is_watched else rng.read(self._drawn), next(batches, _END)
            if is_watched:
                self._drawn.update(rng.changes(before, rng.read()))
            self._entry[AHEAD] = {kind: before[kind] for kind in self._drawn}
            yield current
            current = following


class _Calling:
    """An iterable that calls a function for each iterator, as a DataLoader with persistent workers needs."""

    def __init__(self, function: Callable[[], Iterator[Any]]) -> None:
        self._function = function

    def __iter__(self) -> Iterator[Any]:
        return self._function()


def order_of(entry: Entry, root: str = "") -> dict[str, Any] | None:
    """Returns a cursor as a held job records the order of its batches, or None if the entry has none.

    `root` is the loader's path in that job's record.
    """
    if EPOCH not in entry:
        return None
    start = samplers.as_order({root + path: value for path, value in entry[AT_START].items()})
    now = {root + path: value for path, (_, value) in entry.get(LATEST, {}).items()}
    return {
        EPOCH: entry[EPOCH],
        AT_ITER: {"generators": rng.as_rows(entry[AT_ITER]), "own": start},
        AT_FIRST_BATCH: {"generators": rng.as_rows(entry[AT_FIRST_BATCH] or {}), "own": start},
        "now": {"generators": {}, "own": samplers.as_order(now)},
    }


def persistent_workers_of(entry: Entry, epoch: int) -> list[rng.States]:
    """Returns the RNG states with which persistent workers begin that epoch, or [] unless they are older than it."""
    if entry.get(WORKERS_SINCE, epoch) == epoch:
        return []
    return list(entry[WORKERS_AT_START]) if entry[EPOCH] == epoch else _workers_in(entry)


def _workers_in(entry: Entry) -> list[rng.States]:
    return [entry[name] for name in itertools.takewhile(entry.__contains__, map(WORKER.format, itertools.count()))]


def for_rank(init: Any, rank: int) -> Any:
    """Gives the rank to the function with which either framework seeds its workers."""
    is_by_rank = isinstance(init, functools.partial) and "rank" in init.keywords
    return functools.partial(init, rank=rank) if is_by_rank else init


def _not_repeatable() -> UnsupportedScript:
    return UnsupportedScript("The sampler gives another order when its epoch is repeated", "Give it a seed")
