"""Patches a framework's attributes temporarily, and checks that the framework has them."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from elasticjob.protocol.opening import OWNERS_OF_OPEN
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.groups.threads import undoing

_USE_A_TESTED_RELEASE = "Use a release that the manual lists"


@contextmanager
def replaced(target: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes on an object or a module inside the block. On an object they shadow those of its class.

    Raises `UnsupportedScript` for a name that the target lacks, because nothing would ever read it.
    """
    own = vars(target)
    for name in attributes:
        if name not in own and not hasattr(target, name):
            raise _lacks(getattr(target, "__name__", type(target).__name__), name)
    before = {name: own[name] for name in attributes if name in own}

    def put_back() -> None:
        for name in attributes:
            own.pop(name, None)
        own.update(before)

    own.update(attributes)
    with undoing(put_back):
        yield


@contextmanager
def replaced_in_class(kind: type, **attributes: Any) -> Iterator[None]:
    """Sets attributes on a class inside the block."""
    before = {name: vars(kind)[name] for name in attributes if name in vars(kind)}

    def put_back() -> None:
        for name in attributes:
            setattr(kind, name, before[name]) if name in before else delattr(kind, name)

    for name, value in attributes.items():
        setattr(kind, name, value)
    with undoing(put_back):
        yield


@contextmanager
def replaced_open(function: Callable[..., Any]) -> Iterator[None]:
    """Replaces `open` with that function inside the block."""
    with ExitStack() as stack:
        for owner in OWNERS_OF_OPEN:
            stack.enter_context(replaced(owner, open=function))
        yield


class Calls:
    """Checks that a framework really calls the methods that have been replaced. A later release may not."""

    def __init__(self) -> None:
        self._awaited: set[str] = set()

    def expect(self, **methods: Callable[..., Any]) -> dict[str, Any]:
        """Returns the methods, for `replaced`, wrapped to record that they have been called."""

        def note_and_call(name: str, *arguments: Any, **keywords: Any) -> Any:
            self._awaited.discard(name)
            return methods[name](*arguments, **keywords)

        self._awaited.update(methods)
        return {name: functools.partial(note_and_call, name) for name in methods}

    def check(self) -> None:
        """Raises `UnsupportedScript` unless every expected method has been called."""
        if self._awaited:
            raise UnsupportedScript(f"The training loop has not called {min(self._awaited)}", _USE_A_TESTED_RELEASE)


def require(target: Any, paths: Iterable[str], release: str) -> None:
    """Refuses a release of a framework that lacks any of these dotted names."""
    for path in paths:
        try:
            *owners, name = path.split(".")
            inspect.getattr_static(functools.reduce(getattr, owners, target), name)  # a property may not work yet
        except AttributeError:
            raise _lacks(release, path) from None


def _lacks(owner: str, name: str) -> UnsupportedScript:
    return UnsupportedScript(f"{owner} has no {name}", _USE_A_TESTED_RELEASE)


def is_a(value: Any, *classes: str) -> bool:
    """Whether the value is an instance of a class with one of these names. Lightning has each in two packages."""
    return any(kind.__name__ in classes for kind in type(value).__mro__)


def package_of(value: Any) -> str:
    """Returns the top-level package that defines a value's class, or a method."""
    return str(value.__module__).partition(".")[0]


def do_nothing(*_: Any, **__: Any) -> None:
    """Takes the place of a method that must not run."""
