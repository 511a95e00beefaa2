"""Detects a dataset or a collator that updates a counter, or a generator of its own, as it makes batches.

A process that reads for several virtual ranks would count too fast, and a DataLoader's workers lose their counters at a
resize.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.script_state import data_variables, objects
from elasticjob.training.model_state import generators

Numbers = dict[tuple[int, str], str]  # each number's repr, by the id of its owner and by its label

_END = object()


class _Count(NamedTuple):
    """A counter that was found. A DataLoader worker returns it as its batch, as no BaseException would get through."""

    label: str


class CollatorInWorker:
    """Wraps a collator to look for counters inside DataLoader workers, whose copies no other process can see."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn, self._calls, self._first = collate_fn, 0, Numbers()

    def __call__(self, samples: Any) -> Any:
        batch, self._calls = self._collate_fn(samples), self._calls + 1
        if self._calls.bit_count() > 1:
            return batch
        dataset = getattr(get_worker_info(), "dataset", None)
        numbers = _numbers(dataset, self._collate_fn)
        self._first = self._first or numbers
        return (_first_change(self._first, numbers) and self._confirmed(dataset)) or batch

    def _confirmed(self, dataset: Any) -> _Count | None:
        """Makes one batch twice, and returns a number that changes again. A counter does; a shard's index does not."""
        with generators.kept():
            self._collate_fn([dataset[0]])
            before = _numbers(dataset, self._collate_fn)
            self._collate_fn([dataset[0]])
        return _first_change(before, _numbers(dataset, self._collate_fn))


def refusing_counts(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Yields the loader's batches, and raises `UnsupportedScript` if making one changes a counter.

    A counter changes with every batch, so only batches 1, 2, 4, 8 and so on are checked.
    """
    for number in itertools.count(1):
        is_watched = number.bit_count() == 1 and not loader.num_workers
        before = _numbers(loader.dataset, loader.collate_fn) if is_watched else {}
        batch = next(batches, _END)
        found = _first_change(before, _numbers(loader.dataset, loader.collate_fn)) if is_watched else batch
        if isinstance(found, _Count):
            raise UnsupportedScript(f"Making a batch changes {found.label}", "Let a batch depend only on its samples")
        if batch is _END:
            return
        yield batch


@contextmanager
def finding_change(*roots: Any) -> Iterator[list[str]]:
    """Yields a list, which gets the label of a number or a generator that the block changes, if `roots` lead to one."""
    find_change, found = watch(*roots), list[str]()
    yield found
    if changed := find_change():
        found.append(changed.label)


def watch(*roots: Any) -> Callable[[], _Count | None]:
    """Returns a function that finds a number or a generator which has changed since, if `roots` lead to one."""
    before = _numbers(*roots)
    return lambda: _first_change(before, _numbers(*roots))


def _first_change(before: Numbers, after: Numbers) -> _Count | None:
    """Returns the first number whose value has changed. New numbers are ignored, because they belong to a cache."""
    return next((_Count(key[1]) for key, value in before.items() if after.get(key, value) != value), None)


def _numbers(*roots: Any) -> Numbers:
    """Returns the numbers of the script's own that can be reached from `roots`, and the states of any generators."""
    found = Numbers()
    for variable in data_variables.find(*roots):
        if objects.is_generator(variable.value):
            label = variable.label if variable.is_the_scripts else f"{type(variable.holder).__name__}.{variable.name}"
            found[id(variable.holder), label] = objects.digest(variable.value).hex()
        elif variable.is_the_scripts:
            numbers = data_variables.numbers_in(variable.value)
            found |= {(id(variable.holder), variable.label + path): text for path, text in numbers.items()}
    return found
