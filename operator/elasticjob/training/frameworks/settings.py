"""Reads and compares the settings that must not change while a job trains.

A checkpoint brings its own rates, its own schedule and its own place in the data. So a job that resumed after an edit
would ignore a new rate, and with a new batch size it would repeat or skip samples.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import IterableDataset

from elasticjob.training.errors import CannotResume
from elasticjob.training.frameworks.callers import is_installed
from elasticjob.training.frameworks.variables import is_stamp

_FOR_SPEED = {"fused", "foreach", "capturable", "differentiable"}
_MOST_NAMED = 3


class Setting(NamedTuple):
    """A value that the script has set its training up with."""

    value: int | float | str  # an integer is a size of the data
    may_vary: bool = False  # between two starts of one script, so it is compared only after an edit


Settings = dict[str, Setting]


def of_optimizers(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> Settings:
    """Returns what the script has made its optimizers and schedulers with.

    A step or a checkpoint overwrites all but the optimizers' defaults, so only those are returned after either.
    """
    optimizers, schedulers = list(optimizers), list(schedulers)
    states = (state for optimizer in optimizers for state in getattr(optimizer, "state", {}).values())
    has_stepped = any(not isinstance(state, dict) or state.get("step", 1) for state in states if state)
    has_stepped |= any(getattr(scheduler, "last_epoch", 0) > 0 for scheduler in schedulers)
    found: Settings = {}
    for number, optimizer in enumerate(optimizers):
        found |= _of_group(getattr(optimizer, "defaults", {}), _numbered("{}", number))
        for place, group in enumerate(() if has_stepped else getattr(optimizer, "param_groups", ()), start=1):
            initial = {"lr": group.get("initial_lr", group.get("lr"))}  # a scheduler has already changed the rate
            found |= _of_group(group | initial, _numbered(f"{{}} of parameter group {place}", number))
    for number, scheduler in enumerate(() if has_stepped else schedulers):
        with suppress(AttributeError):
            own = of_values(dict(_flattened(scheduler.state_dict(), _numbered("the scheduler", number))))
            found |= own if is_installed(type(scheduler).__module__) else varying(own)
    return found


def of_data(dataset: Any, batch_size: Any, number: int = 0) -> Settings:
    """Returns the sizes of a dataset and of its batches, as far as they are known."""
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    sizes = {"the number of samples": is_indexed and len(dataset), "the batch size": batch_size}
    return {_numbered(name, number): Setting(size) for name, size in sizes.items() if type(size) is int}


def of_values(values: Mapping[str, Any]) -> Settings:
    """Returns those values that are plain data, as text. A time is left out."""
    found = {}
    for name, value in values.items():
        with suppress(TypeError, ValueError):
            if not (isinstance(value, int | float) and is_stamp(value)):
                found[name] = Setting(json.dumps(value))
    return found


def varying(found: Settings, with_sizes: bool = True) -> Settings:
    """Marks settings as ones that a script may rightly set up otherwise when it resumes."""
    return {name: Setting(value, may or with_sizes or type(value) is not int) for name, (value, may) in found.items()}


def require_same(current: Settings, saved: Mapping[str, Any], path: str, is_edited: bool) -> None:
    """Raises if a setting is not the one that the checkpoint at that path was trained with."""
    changed: dict[tuple[Any, Any], str] = {}  # one edit shows in each parameter group, and is named once
    for name, (value, may_vary) in current.items():
        if saved.get(name, value) != value and (is_edited or not may_vary):
            changed.setdefault((str(value), str(saved[name])), name)
    if named := [f"{name} is {new}, but was {old}" for (new, old), name in changed.items()][:_MOST_NAMED]:
        raise CannotResume(
            f"The job can't resume from {path} with other settings: {'; '.join(named)}. Take that back, or create a "
            "new job."
        )


def _of_group(group: Mapping[str, Any], label: str) -> Settings:
    found = {}
    for name, value in group.items():
        if name not in _FOR_SPEED and isinstance(value, bool | tuple):
            found[label.format(name)] = Setting(str(value))
        elif name not in _FOR_SPEED and (isinstance(value, int | float) or (type(value) is Tensor and not value.dim())):
            found[label.format(name)] = Setting(float(value))
    return found


def _flattened(state: Mapping[str, Any], owner: str) -> Iterator[tuple[str, Any]]:
    """Yields a scheduler's values by name, with those of the schedulers that it chains."""
    for name, value in state.items():
        if isinstance(value, list) and value and all(isinstance(inner, dict) for inner in value):
            for number, inner in enumerate(value):
                yield from _flattened(inner, f"{owner}'s {name}[{number}]")
        elif name not in ("_last_lr", "base_lrs"):  # the parameter groups have these
            yield f"{owner}'s {name}", value


def _numbered(name: str, number: int) -> str:
    return f"{name} ({number + 1})" if number else name
