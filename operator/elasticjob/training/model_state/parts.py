"""Finds the objects among a state's parts, and puts saved values back into the very containers that hold them.

An *object* is anything with `state_dict` and `load_state_dict`. It may be a part by itself, or lie in a list, a tuple
or a dictionary. The script keeps its own references to all of these, so none may be replaced by a copy.
"""

import copy
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from elasticjob.training.model_state import generators, trees


def is_object(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_like(one: Any, other: Any) -> bool:
    """Whether both are tensors, of which one can be copied into the other."""
    return (
        isinstance(one, Tensor) and isinstance(other, Tensor) and (one.shape, one.dtype) == (other.shape, other.dtype)
    )


def find_objects(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields each object in a part, with a name such as `schedulers[0]`."""
    if is_object(value):
        yield name, value
    elif generators.Own.suits(value):
        yield name, generators.Own(value)
    elif isinstance(value, dict) or type(value) in (list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_objects(f"{name}[{key!r}]", item)


def as_given(found: Any) -> Any:
    """Returns the script's original object for a result of `find_objects`, unwrapping a random generator."""
    return found.generator if isinstance(found, generators.Own) else found


def placeholder(name: str) -> str:
    """Returns the string that stands for an object among the saved values."""
    return f"<the object {name}>"


def with_placeholders(value: Any, names: Mapping[int, str]) -> Any:
    """Returns a copy of the value with each object replaced by its placeholder. `names` is keyed by id."""
    if id(value) in names:
        return placeholder(names[id(value)])
    if isinstance(value, dict):
        new = copy.copy(value)
        for key, item in value.items():
            new[key] = with_placeholders(item, names)
        return new
    if type(value) in (list, tuple):
        return type(value)(with_placeholders(item, names) for item in value)
    return value


class Restorer:
    """Makes live values equal to saved ones, in place wherever that is possible."""

    def __init__(self, objects: Mapping[str, Any], state_dicts: Mapping[str, Any]) -> None:
        self._objects = {placeholder(name): as_given(found) for name, found in objects.items()}
        self._filled: set[int] = set()
        # What each live tensor has been filled from. Two may share memory here, and not where they were saved.
        live, saved = trees.tensors({name: o.state_dict() for name, o in objects.items()}), trees.tensors(state_dicts)
        self._sources: dict[Hashable, Hashable] = {
            trees.identity(tensor): trees.identity(saved[path]) for path, tensor in live.items() if path in saved
        }

    def restore(self, live: Any, saved: Any) -> Any:
        """Returns `live` updated in place to match `saved` if that is possible, and otherwise a replacement."""
        if isinstance(saved, str):
            return self._objects.get(saved, saved)
        if isinstance(saved, Tensor):
            return self._restore_tensor(live, saved)
        is_usable = type(live) is type(saved) and id(live) not in self._filled
        if isinstance(saved, dict):
            items = {key: self.restore(live.get(key) if is_usable else None, item) for key, item in saved.items()}
            return self._fill(live if is_usable else saved, items)
        if type(saved) in (list, tuple):
            own = dict(enumerate(live if is_usable else ()))
            values = [self.restore(own.get(index), item) for index, item in enumerate(saved)]
            return tuple(values) if type(saved) is tuple else self._fill(live if is_usable else saved, values)
        if isinstance(saved, set | deque) and is_usable:
            return self._fill(live, list(saved))
        return saved

    def _restore_tensor(self, live: Any, saved: Tensor) -> Tensor:
        source = trees.identity(saved)
        if not is_like(live, saved) or self._sources.setdefault(trees.identity(live), source) != source:
            return saved
        with torch.no_grad():  # not through detach(), which copies a sparse tensor
            live.copy_(saved)
        return live  # type: ignore[no-any-return]

    def _fill(self, container: Any, contents: Any) -> Any:
        self._filled.add(id(container))
        refill(container, contents)
        return container


def refill(container: Any, contents: Any) -> None:
    """Replaces all that a dictionary, a list, a set or a deque holds."""
    container.clear()
    if isinstance(container, dict):
        for key, item in contents.items():  # a Counter's update() would add
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
