"""Reads and compares the settings that must not change while a job trains.

A checkpoint brings its own rates, its own schedule and its own place in the data. So a job that resumed after an edit
would ignore a new rate, and with a new batch size it would repeat or skip samples.
"""

import functools
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from elasticjob.training.callers import is_installed
from elasticjob.training.errors import SettingsChanged
from elasticjob.training.settings.stamps import is_stamp

log = logging.getLogger(__name__)

_NO_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}  # of a parameter group
_MOST_NAMED = 3


class Setting(NamedTuple):
    """A value that the script has set its training up with."""

    value: int | str  # an integer is a size of the data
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
        found[_numbered("the optimizer", number)] = Setting(type(getattr(optimizer, "optimizer", optimizer)).__name__)
        found |= _of_group(getattr(optimizer, "defaults", {}), _numbered("{}", number))
        for place, group in enumerate(() if has_stepped else getattr(optimizer, "param_groups", ()), start=1):
            initial = {"lr": group.get("initial_lr", group.get("lr"))}  # a scheduler has already changed the rate
            found |= _of_group(group | initial, _numbered(f"{{}} of parameter group {place}", number))
    for number, scheduler in enumerate(() if has_stepped else schedulers):
        with suppress(AttributeError):
            found |= _of_scheduler(getattr(scheduler, "scheduler", scheduler), _numbered("the scheduler", number))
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
        with suppress(TypeError):
            if not (isinstance(value, int | float) and is_stamp(value)):
                found[name] = Setting(json.dumps(_plain(value)))
    return found


def varying(found: Settings, with_sizes: bool = True) -> Settings:
    """Marks settings as ones that a script may rightly set up otherwise when it resumes."""
    return {name: Setting(value, may or with_sizes or type(value) is not int) for name, (value, may) in found.items()}


def require_same(
    current: Settings, saved: Mapping[str, Any], path: str, edited: str | None, is_own: bool = True
) -> None:
    """Raises if a setting is not the one that the checkpoint at that path was trained with.

    `edited` is the part of the program that has changed since, if any. `is_own` is false for another job's checkpoint.
    """
    changed = {name: setting for name, setting in current.items() if saved.get(name, setting.value) != setting.value}
    by_values = {(str(s.value), str(saved[name])): name for name, s in reversed(changed.items())}  # not for each group
    named = "; ".join([f"{name} is {new}, but was {old}" for (new, old), name in by_values.items()][-_MOST_NAMED:])
    if any(edited or not (is_own and setting.may_vary) for setting in changed.values()):
        remedy = f"Take back the edit of {edited}" if edited and is_own else "Take that back"
        raise SettingsChanged(
            f"The job can't resume from {path} with other settings: {named}. {remedy}, or use another folder."
        )
    if changed:
        log.warning("The script has not been edited, so the job resumes from %s although %s.", path, named)


def _of_group(group: Mapping[str, Any], label: str) -> Settings:
    values = {label.format(name): value for name, value in group.items() if name not in _NO_SETTINGS}
    return of_values({name: float(value) if type(value) is int else value for name, value in values.items()})


def _of_scheduler(scheduler: Any, owner: str) -> Settings:
    """Returns a scheduler's class and state, and the numbers that its functions are bound to."""
    state, bound = of_values(dict(_flattened(scheduler.state_dict(), owner))), dict[str, Any]()
    for function in getattr(scheduler, "lr_lambdas", ()):
        if isinstance(function, functools.partial):
            bound |= function.keywords
        elif cells := getattr(function, "__closure__", None):
            with suppress(ValueError):  # a variable has no value yet
                bound |= zip(function.__code__.co_freevars, [cell.cell_contents for cell in cells], strict=True)
    numbers = {f"{owner}'s {name}": value for name, value in bound.items() if isinstance(value, int | float)}
    state = state if is_installed(type(scheduler).__module__) else varying(state)
    return {owner: Setting(type(scheduler).__name__)} | state | varying(of_values(numbers))


def _plain(value: Any) -> Any:
    """Returns the value without the arrays, mappings and sequences that JSON lacks."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist") and len(getattr(value, "shape", ())) == 0:
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value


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
