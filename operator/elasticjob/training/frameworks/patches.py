"""Tools for reaching into a framework: they replace its attributes for a while, and check that it has them."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from elasticjob.training.errors import UnsupportedScript


@contextmanager
def replaced(target: Any, **attributes: Any) -> Iterator[None]:
    """Gives an object or a module these attributes for a while. On an object they hide its class's."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def require(target: Any, paths: Iterable[str], release: str) -> None:
    """Refuses a release of a framework that lacks any of these dotted names."""
    for path in paths:
        try:
            *owners, name = path.split(".")
            inspect.getattr_static(functools.reduce(getattr, owners, target), name)  # a property may not work yet
        except AttributeError:
            raise UnsupportedScript(f"{release} has no {path}", "Use a release that the manual lists") from None


def is_a(value: Any, *classes: str) -> bool:
    """`isinstance` by name, because Lightning has each class in two packages."""
    return any(kind.__name__ in classes for kind in type(value).__mro__)


def package_of(value: Any) -> str:
    """The package that defines a value's class, or a method."""
    return str(value.__module__).partition(".")[0]


def do_nothing(*_: Any, **__: Any) -> None:
    """Takes the place of a method that must not run."""
