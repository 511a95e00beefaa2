"""Finds the variables that a dataset or a collator can reach. It touches no tensor, so a forked worker can use it."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from elasticjob.training import callers
from elasticjob.training.frameworks.script_state import containers, objects, spaces

_Namespace = tuple[Any, str | None, MutableMapping[str, Any], Iterable[str]]  # holder, prefix, space and names to read

_MOST_OBJECTS = 1000


class Variable(NamedTuple):
    """An attribute, or a global or closure variable."""

    path: str  # from the roots of the search; it is the same in every process
    holder: Any
    prefix: str | None  # for its label, or None if it is not the script's own
    space: MutableMapping[str, Any]
    name: str

    @property
    def value(self) -> Any:
        return self.space.get(self.name)

    @property
    def is_the_scripts(self) -> bool:
        return self.prefix is not None

    @property
    def label(self) -> str:
        return f"{self.prefix}.{self.name}".removeprefix("__main__.")


def find(*roots: Any) -> Iterator[Variable]:
    """Yields the variables of `roots`, and of the objects and functions that those lead to."""
    for path, (holder, prefix, space, names) in _search(roots):
        yield from (Variable(f"{path}.{name}", holder, prefix, space, name) for name in list(names))


def assign(roots: Iterable[Any], values: Mapping[str, Any]) -> None:
    """Sets the variables with those paths, which need not exist yet. The value `...` deletes one."""
    for path, (_, _, space, _) in _search(roots):
        for name, value in ((own.rpartition(".")[2], v) for own, v in values.items() if own.rpartition(".")[0] == path):
            if value is ...:
                space.pop(name, None)
            elif objects.is_generator(value) and type(space.get(name)) is type(value):  # others may refer to it
                objects.set_state(space[name], objects.state_of(value))
            else:
                space[name] = value
            objects.keep_generator(space)


def numbers_in(value: Any) -> dict[str, str]:
    """Returns the `repr` of each number in the value, by its path there."""
    return {path: repr(leaf) for path, leaf in containers.leaves(value, depth=2) if _may_count(leaf)}


def _search(roots: Iterable[Any]) -> Iterator[tuple[str, _Namespace]]:
    reached = [(str(number), root) for number, root in enumerate(roots)]
    seen = {id(root) for _, root in reached}
    for path, found in reached:  # the list grows during the loop
        for number, namespace in enumerate(_namespaces(found)):
            yield f"{path}.{number}", namespace
            for name in list(namespace[3]):
                for inner, leaf in containers.leaves(namespace[2].get(name), depth=2):
                    if _may_lead_on(leaf) and id(leaf) not in seen and len(reached) < _MOST_OBJECTS:
                        seen.add(id(leaf))
                        reached.append((f"{path}.{number}.{name}{inner}", leaf))


def _may_count(value: Any) -> bool:
    is_number = not isinstance(value, bool | Tensor) and containers.is_number(value)
    return is_number or isinstance(value, itertools.count)


def _may_lead_on(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, Tensor | nn.Module | ModuleType | type)


def _namespaces(found: Any) -> Iterator[_Namespace]:
    own: MutableMapping[str, Any]
    if isinstance(found, functools.partial):
        yield found, "partial", (own := {"func": found.func, "args": found.args, **found.keywords}), own
    elif isinstance(found, MethodType):
        yield found, None, {"self": found.__self__}, ["self"]
    elif isinstance(found, FunctionType):
        if callers.is_the_scripts(found):
            code, module = found.__code__, found.__globals__
            own = spaces.Cells(dict(zip(code.co_freevars, found.__closure__ or (), strict=True)))
            yield found, found.__name__, own, own
            yield module, found.__module__, module, [name for name in code.co_names if name in module]
        yield found, found.__name__, vars(found), vars(found)
    else:
        kinds = [kind for kind in type(found).__mro__ if callers.is_the_scripts(kind)]
        yield found, type(found).__name__ if kinds else None, (own := getattr(found, "__dict__", {})), own
        yield from ((kind, kind.__name__, spaces.ClassAttributes(kind), vars(kind)) for kind in kinds)
