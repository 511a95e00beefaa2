"""Copies, compares and encodes a script's lists and dictionaries, cheaply enough to run at every step."""

import builtins
import copy
import itertools
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.model_state.parts import is_like, refill

KINDS = (list, tuple, set, deque, dict)
_PLAIN_KINDS = (*KINDS, defaultdict, Counter, OrderedDict)
_SCALARS = (bool, int, float, str, type(None))
_MOST_NESTED = 64  # the items of a longer container are taken not to change inside
_MOST_COMPARED = 1024  # of a longer one, a quick comparison looks only at the length and the ends
_DEEPEST = 6


def is_number(value: Any) -> bool:
    """Whether the value is a Python, NumPy or torch scalar. A trainable tensor does not count."""
    kind = type(value)
    if kind is Tensor:
        return value.shape == () and not (value.requires_grad and value.is_leaf)
    return kind in (bool, int, float) or (kind.__module__ == "numpy" and getattr(value, "shape", None) == ())


def is_array(value: Any) -> bool:
    """Whether it is a tensor or one of NumPy's arrays, and not just a number."""
    return (isinstance(value, Tensor) or type(value).__name__ == "ndarray") and not is_number(value)


def is_plain(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether the value holds only numbers and strings. Only the ends of a long container are checked."""
    if isinstance(value, KINDS):
        return depth > 0 and type(value) in _PLAIN_KINDS and all(is_plain(item, depth - 1) for item in ends(value))
    return type(value) in _SCALARS or is_number(value)


def ends(container: Any) -> list[Any]:
    """Returns all the values of a short container, and the first and the last few of a long one."""
    values = container.values() if isinstance(container, dict) else container
    if len(values) <= _MOST_NESTED:
        return list(values)
    last = () if isinstance(values, set) else itertools.islice(reversed(values), 8)
    return [*itertools.islice(values, 8), *last]


def leaves(value: Any, depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Yields what is inside short containers, each with its path."""
    if not isinstance(value, KINDS):
        yield "", value
    elif depth and not isinstance(value, set) and (len(value) <= _MOST_NESTED or _has_parameters(value)):
        for key, item in _items(value):
            yield from ((f"[{key!r}]{path}", leaf) for path, leaf in leaves(item, depth - 1))


def has_containers(container: Any) -> bool:
    """Whether it is a short container with another inside."""
    return len(container) <= _MOST_NESTED and any(isinstance(item, KINDS) for item in ends(container))


def remember(container: Any) -> Callable[[], None]:
    """Returns a function that gives a short container, and those inside it, the very items that they have now."""
    found = [(container, _DEEPEST)]
    for own, depth in found:  # the list grows during the loop
        if depth and len(own) <= _MOST_NESTED and not isinstance(own, set):
            found += [(item, depth - 1) for _, item in _items(own) if isinstance(item, KINDS)]
    kept = [(own, copy.copy(own)) for own, _ in found if len(own) <= _MOST_NESTED and not isinstance(own, tuple)]

    def refill_all() -> None:
        for own, items in kept:
            refill(own, items)

    return refill_all


def local_functions(value: Any, depth: int = _DEEPEST) -> Iterator[tuple[str, FunctionType]]:
    """Yields the lambdas and inner functions in short containers, also a `defaultdict`'s own, each with its path."""
    function = value.default_factory if isinstance(value, defaultdict) else value
    if isinstance(function, FunctionType) and "<" in function.__qualname__:
        yield "", function
    if isinstance(value, KINDS) and depth and not isinstance(value, set) and len(value) <= _MOST_NESTED:
        for key, item in _items(value):
            yield from ((f"[{key!r}]{path}", found) for path, found in local_functions(item, depth - 1))


class Copy:
    """A snapshot of a container. It never changes, so `deepcopy` shares it."""

    def __init__(self, value: Any) -> None:
        self.value = duplicate(value)

    def __deepcopy__(self, memo: Any) -> "Copy":
        return self

    def __reduce__(self) -> Any:
        return _decoded_copy, (encode(self.value),)


def duplicate(value: Any, depth: int = _DEEPEST) -> Any:
    """Returns a copy of nested containers that shares their leaves."""
    if not isinstance(value, KINDS) or not depth:
        return value
    if isinstance(value, tuple):  # which can't change, though what is in it can
        items = (duplicate(item, depth - 1) for item in value)
        return tuple.__new__(type(value), items) if _is_nesting_tuple(value) else value
    result: Any = copy.copy(value)
    if len(value) <= _MOST_NESTED and not isinstance(value, set):
        for key, item in _items(value):
            if isinstance(item, KINDS):
                result[key] = duplicate(item, depth - 1)
    return result


def are_same(live: Any, kept: Any, is_thorough: bool = False, depth: int = _DEEPEST) -> bool:
    """Whether a value is still like its duplicate. Tensors are not compared, since that would wait for a GPU."""
    if live is kept:
        return True
    if type(live) is not type(kept) or not depth:
        return False
    if not isinstance(live, KINDS):
        return type(live) in _SCALARS and bool(live == kept)
    if len(live) != len(kept) or isinstance(live, set):
        return len(live) == len(kept) and (len(live) > _MOST_COMPARED or bool(live == kept))
    if len(live) > _MOST_COMPARED and not is_thorough:
        ours, theirs = ends(live), ends(kept)
    elif isinstance(live, dict):
        ours, theirs = [*live, *live.values()], [*kept, *kept.values()]
    else:
        ours, theirs = list(live), list(kept)
    return all(map(operator.is_, ours, theirs)) or all(
        are_same(one, other, is_thorough, depth - 1) for one, other in zip(ours, theirs, strict=True)
    )


def restored(live: Any, saved: Any) -> Any:
    """Returns the value to assign back to an attribute.

    It updates `live` in place if it can, as others may share it.
    """
    if isinstance(saved, nn.Module) and type(live) is type(saved) and live is not saved:
        live.load_state_dict(saved.state_dict())
        return live
    if (
        is_array(live)
        and is_array(saved)
        and live is not saved
        and is_like(torch.as_tensor(live), torch.as_tensor(saved))
    ):
        torch.as_tensor(live).detach().copy_(torch.as_tensor(saved))
        return live
    if isinstance(saved, dict) and isinstance(live, dict):
        refill(live, {key: restored(_place_for(item, live, key), item) for key, item in saved.items()})
    elif (
        isinstance(saved, tuple) and _is_nesting_tuple(saved) and type(live) is type(saved) and len(live) == len(saved)
    ):
        items = list(map(restored, live, saved))
        return live if all(map(operator.is_, items, live)) else tuple.__new__(type(live), items)
    elif isinstance(saved, list | set | deque) and type(live) is type(saved):
        refill(live, duplicate(saved))
    else:
        return duplicate(saved)
    return live


def encode(value: Any) -> Any:
    """Returns a plain value in JSON's types."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Tensor):
        return ["tensor", value.tolist(), str(value.dtype).partition(".")[2], value.device.type]
    if not isinstance(value, KINDS):
        return value.tolist() if hasattr(value, "tolist") else repr(value)  # from the middle of a long container
    if isinstance(value, dict):
        factory = getattr(getattr(value, "default_factory", None), "__name__", "")
        kind = "counter" if isinstance(value, Counter) else "dict"
        return [kind, [[encode(key), encode(item)] for key, item in value.items()], factory]
    kind = next(kind.__name__ for kind in KINDS if isinstance(value, kind))
    return [kind, [encode(item) for item in value], getattr(value, "maxlen", None)]


def decode(data: Any) -> Any:
    """Undoes `encode`."""
    if not isinstance(data, list):
        return data
    kind, *fields = data
    if kind == "tensor":
        return torch.as_tensor(fields[0], dtype=getattr(torch, fields[1]), device=fields[2])
    if kind in ("dict", "counter"):
        items = {decode(key): decode(item) for key, item in fields[0]}
        if fields[1]:
            is_builtin = fields[1] in ("list", "dict", "set", "int", "float")
            return defaultdict(getattr(builtins, fields[1]) if is_builtin else None, items)
        return Counter(items) if kind == "counter" else items
    values = map(decode, fields[0])
    return deque(values, fields[1]) if kind == "deque" else {"list": list, "tuple": tuple, "set": set}[kind](values)


def _decoded_copy(data: Any) -> Copy:
    return Copy(decode(data))


def _place_for(item: Any, live: dict[Any, Any], key: Any) -> Any:
    """Returns the live value to update. A `defaultdict` makes a missing inner one, as `encode` can't keep a lambda."""
    lacks_factory = isinstance(item, defaultdict) and not item.default_factory
    return live[key] if lacks_factory and isinstance(live, defaultdict) and live.default_factory else live.get(key)


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _is_nesting_tuple(value: tuple[Any, ...]) -> bool:
    """Whether it is a short tuple, plain or named, with a container in it."""
    is_pythons = type(value) is tuple or hasattr(value, "_make")
    return is_pythons and has_containers(value)


def _has_parameters(container: Any) -> bool:
    """Whether the container may be a copy of a model's weights, as an EMA keeps.

    A longer one is taken for a dataset.
    """
    return len(container) <= 4 * _MOST_COMPARED and isinstance(ends(container)[0], Tensor)
