"""Finds a dataset or a collator that keeps a count as it makes batches.

One process that reads for several ranks would count too fast, and a DataLoader's workers lose their counts at a change.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import callers
from elasticjob.training.frameworks.script_state import containers, owners, spaces

Numbers = dict[str, float]  # by their labels

_END = object()


class _Changed(NamedTuple):
    """What a worker sends in place of a batch, since its DataLoader would not pass `UnsupportedScript` on."""

    label: str


class CollatorInWorker:
    """Wraps the collator of a DataLoader with workers. They change their own copies, where no other process sees it."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self.collate_fn, self._calls, self._first = collate_fn, 0, Numbers()

    def __call__(self, samples: Any) -> Any:
        batch, self._calls = self.collate_fn(samples), self._calls + 1
        if self._calls.bit_count() > 1:
            return batch
        numbers = _numbers([get_worker_info(), self])
        self._first = self._first or numbers
        return _difference(self._first, numbers) or batch


def refusing_counts(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Yields that loader's batches. A count changes with each, so it looks only at batches 1, 2, 4, 8 and so on."""
    number = 1
    while True:
        before = _numbers([loader]) if number.bit_count() == 1 and not loader.num_workers else None
        batch, number = next(batches, _END), number + 1
        changed = batch if isinstance(batch, _Changed) else before and _difference(before, _numbers([loader]))
        if changed:
            raise UnsupportedScript(f"Making a batch changes {changed.label}", "Let a batch depend only on its samples")
        if batch is _END:
            return
        yield batch


def _difference(before: Numbers, after: Numbers) -> _Changed | None:
    """A number that is new belongs to a cache."""
    changed = (label for label, value in before.items() if repr(after.get(label, value)) != repr(value))
    return next(map(_Changed, changed), None)


def _numbers(holders: list[Any]) -> Numbers:
    """Returns the numbers that their datasets and collators can reach. A forked worker must not touch a tensor."""
    return {
        f"{label}.{name}{path}".removeprefix("__main__."): leaf
        for part in owners.parts_of(holders)
        for label, space in _spaces(part)
        for name, value in list(space.items())
        for path, leaf in containers.leaves(value, depth=1)
        if type(leaf) in (int, float)
    }


def _spaces(part: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields its attributes and, if its code is the script's, those of its class, its closure and its module."""
    code = part if isinstance(part, FunctionType) else type(part)
    yield code.__name__, vars(part)
    if not callers.is_installed(code.__module__):
        yield code.__module__, vars(sys.modules[code.__module__])
        if isinstance(code, FunctionType):
            yield code.__name__, spaces.Cells(dict(zip(code.__code__.co_freevars, code.__closure__ or (), strict=True)))
        else:
            yield f"class {code.__name__}", spaces.ClassAttributes(code)
