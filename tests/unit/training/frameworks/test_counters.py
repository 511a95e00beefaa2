"""A count that is kept while batches are made is found, wherever the script keeps it and in whichever process."""

import functools
import itertools

import numpy
import pytest
from torch.utils.data import DataLoader, Subset

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import counters

total, tally, lengths = 0, {"rows": 0}, {}


@pytest.fixture(autouse=True)
def stop_workers_quickly(monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)


class Rows:
    def __init__(self, on_read=lambda *_: None):
        self.on_read, self.read = on_read, 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.on_read(self, index)
        return index

    def collate(self, rows):
        self.read += 1
        return rows


def in_a_global(rows):
    global total
    total += 1
    return rows


def in_a_dictionary(rows):
    tally["rows"] += len(rows)
    return rows


def in_a_closure():
    calls = 0

    def collate(rows):
        nonlocal calls
        calls += 1
        return rows

    return collate


class Wrapper:
    def __init__(self, inner):
        self.inner, self.numbers, self.calls = inner, itertools.count(), numpy.int64(0)

    def __call__(self, rows):
        return self.inner(self, rows)


def with_a_cache(rows):
    lengths[rows[0]] = len(rows)
    return rows


def read(dataset, collate, workers):
    collate = counters.CollatorInWorker(collate) if workers else collate
    loader = DataLoader(dataset, collate_fn=collate, num_workers=workers)
    return counters.refusing_counts(loader, iter(loader))


COUNTS = {
    "test_counters.total": (range(8), in_a_global),
    "test_counters.tally['rows']": (range(8), in_a_dictionary),
    "collate.calls": (range(8), in_a_closure()),
    "Rows.read": (range(8), Rows().collate),
    "changes collate.calls": (range(8), functools.partial(lambda inner, rows: inner(rows), in_a_closure())),
    "Wrapper.numbers": (range(8), Wrapper(lambda wrapper, _: next(wrapper.numbers))),
    "Wrapper.calls": (range(8), Wrapper(lambda wrapper, _: setattr(wrapper, "calls", wrapper.calls + 1))),
    "changes Rows.read": (Subset(Rows(lambda rows, _: rows.collate([])), range(8)), list),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("label", COUNTS)
def test_a_count_is_refused_before_the_first_batch_that_it_could_change(label, workers):
    with pytest.raises(UnsupportedScript) as refusal:
        list(itertools.islice(read(*COUNTS[label], workers), 2))
    assert label in str(refusal.value)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cache_and_a_count_that_training_keeps_are_let_through(workers):
    batches = [in_a_global(batch) for batch in read(Rows(), with_a_cache, workers)]
    assert batches == [[index] for index in range(8)]


def test_a_worker_may_remember_which_shard_it_has_loaded():
    dataset = Rows(lambda rows, index: setattr(rows, "shard", index // 2))
    assert list(read(dataset, list, workers=1)) == [[index] for index in range(8)]
