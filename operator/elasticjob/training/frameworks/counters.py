"""Detects a dataset or a collator that updates a counter as it makes batches.

A process that reads for several virtual ranks would count too fast, and a DataLoader's workers lose their counters at a
resize.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import get_worker_info

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import callers
from elasticjob.training.frameworks.script_state import containers, spaces
from elasticjob.training.model_state import generators

Numbers = dict[tuple[int, str], str]  # each number's repr, by the id of its owner and by its label

_MOST_OBJECTS = 1000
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


def _first_change(before: Numbers, after: Numbers) -> _Count | None:
    """Returns the first number whose value has changed. New numbers are ignored, because they belong to a cache."""
    return next((_Count(key[1]) for key, value in before.items() if after.get(key, value) != value), None)


def _numbers(*roots: Any) -> Numbers:
    """Returns the numbers that the script's code can reach from `roots`.

    It skips tensors, which a forked worker must not touch.
    """
    numbers, reached, seen = Numbers(), list(roots), set(map(id, roots))
    for found in reached:  # the list grows during the loop
        for holder, prefix, space in _spaces(found):
            for name, value in list(space.items()):
                for path, leaf in containers.leaves(value, depth=2):
                    if prefix is not None and _may_count(leaf):
                        numbers[id(holder), f"{prefix}.{name}{path}".removeprefix("__main__.")] = repr(leaf)
                    elif _may_lead_on(leaf) and id(leaf) not in seen and len(reached) < _MOST_OBJECTS:
                        seen.add(id(leaf))
                        reached.append(leaf)
    return numbers


def _may_count(value: Any) -> bool:
    is_number = not isinstance(value, bool | Tensor) and containers.is_number(value)
    return is_number or isinstance(value, itertools.count)


def _may_lead_on(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, Tensor | nn.Module | ModuleType | type)


def _spaces(found: Any) -> Iterator[tuple[Any, str | None, Mapping[str, Any]]]:
    """Yields the namespaces that an object leads to, each with its owner and a prefix for labels.

    The prefix is None if the variables are not the script's own.
    """
    if isinstance(found, functools.partial):
        yield found, "partial", {"func": found.func, "args": found.args, **found.keywords}
    elif isinstance(found, MethodType):
        yield found, None, {"self": found.__self__}
    elif isinstance(found, FunctionType):
        if callers.is_the_scripts(found):
            code, module = found.__code__, found.__globals__
            yield found, found.__name__, spaces.Cells(dict(zip(code.co_freevars, found.__closure__ or (), strict=True)))
            yield module, found.__module__, {name: module[name] for name in code.co_names if name in module}
        yield found, found.__name__, vars(found)
    else:
        own = [kind for kind in type(found).__mro__ if callers.is_the_scripts(kind)]
        yield found, type(found).__name__ if own else None, getattr(found, "__dict__", {})
        yield from ((kind, kind.__name__, vars(kind)) for kind in own)
