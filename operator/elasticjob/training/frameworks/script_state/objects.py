"""Tracks a script's own random generators, iterators, optimizers and schedulers, whose state is in no attribute."""

import io
import os
import pickle
import random
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.frameworks.script_state.owners import Found
from elasticjob.training.model_state import digests, trees


class OutsideObjects:
    """Detects which of the script's generators, iterators, optimizers and schedulers have changed in training."""

    def __init__(self, found: Found) -> None:
        self._owners = found.owners
        self._objects: dict[str, Any] = {}
        self._labels: dict[str, str] = {}
        self.iterators: list[tuple[str, str]] = []  # there is no way to tell whether one has advanced
        for key, owner in found.owners.items():
            for name, value in owner.space.items():
                if not (owner.is_the_scripts(name) or owner.is_data) or owner.saves_itself:
                    continue
                for path, leaf in containers.leaves(value):
                    if id(leaf) in found.in_the_state:
                        continue
                    if is_generator(leaf) or (_has_state_dict(leaf) and id(leaf) not in found.objects):
                        self._objects[place := f"{key}.{name}{path}"] = leaf
                        self._labels[place] = owner.label_of(name + path)
                    elif is_iterator(leaf) and not owner.is_data and name in found.names_in_use:
                        self.iterators.append((key, name))
        self._first = {place: digest(value) for place, value in self._objects.items()}

    def find_changed(self, is_thorough: bool) -> str | None:
        """Returns the label of a changed object, or None. Any iterator in use counts as changed."""
        for key, name in self.iterators:
            return self._owners[key].label_of(name)
        changed = self._changed() if is_thorough else ()
        return next((self._labels[place] for place in changed), None)

    def backdating(self) -> Callable[["OutsideObjects"], None]:
        """Returns a function that makes the changes so far count for a later tracker too."""
        firsts = {id(self._objects[place]): self._first[place] for place in self._changed()}
        return lambda later: later._first.update(
            {place: firsts[id(value)] for place, value in later._objects.items() if id(value) in firsts}
        )

    def changes(self) -> dict[str, Any]:
        """Returns the states of the objects that have changed."""
        return {place: state_of(self._objects[place]) for place in self._changed()}

    def restore(self, changes: dict[str, Any]) -> None:
        for place in changes.keys() & self._objects.keys():
            set_state(self._objects[place], changes[place])

    def _changed(self) -> Iterator[str]:
        return (place for place, value in self._objects.items() if digest(value) != self._first[place])


def is_generator(value: Any) -> bool:
    """Whether it is a random generator of Python's, NumPy's or torch's."""
    is_numpys = type(value).__module__.startswith("numpy.random") and hasattr(value, "standard_normal")
    return is_numpys or isinstance(value, torch.Generator) or type(value) is random.Random


def keep_generator(space: MutableMapping[str, Any]) -> None:
    """Makes a collator of transformers' keep a restored generator, which it would seed anew in another process."""
    if "_generator_pid" in space and space.get("generator") is not None:
        space["_generator_pid"] = os.getpid()


def is_iterator(value: Any) -> bool:
    """Whether the value is an iterator. An open file is one too, but is assumed to be for writing."""
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _has_state_dict(value: Any) -> bool:
    """Whether the value has state to save. Modules don't count, nor do iterable datasets, which the adapter tracks."""
    kind = type(value)
    return hasattr(kind, "load_state_dict") and not hasattr(kind, "__iter__") and not isinstance(value, nn.Module)


def state_of(value: Any) -> Any:
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state
    return next(getattr(value, name) for name in ("state_dict", "get_state", "getstate") if hasattr(value, name))()


def set_state(value: Any, state: Any) -> None:
    """Undoes all that has changed in that object since `state_of`."""
    if hasattr(value, "bit_generator"):
        value.bit_generator.state = state
    else:
        setters = (name for name in ("load_state_dict", "set_state", "setstate") if hasattr(value, name))
        getattr(value, next(setters))(state)


def digest(value: Any) -> Any:
    state = trees.replace(state_of(value), Tensor, lambda _, tensor: digests.checksum([tensor]))
    return pickle.dumps(state) if is_generator(value) else digests.of(state)
