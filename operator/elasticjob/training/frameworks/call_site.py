"""Describes the call of a framework's training, so that a restarted script's trainings can be told apart."""

import ast
import inspect
import linecache
import sys
import threading
from collections.abc import Iterable
from pathlib import Path, PurePath
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

from elasticjob.training.callers import is_framework, is_installed, locals_of
from elasticjob.training.frameworks import variables
from elasticjob.training.model_state import digests
from elasticjob.training.settings import edits
from elasticjob.training.settings.stamps import is_stamp

_PLAIN = (int, float, str, PurePath)
_COMPREHENSIONS = {"<listcomp>": ast.ListComp, "<setcomp>": ast.SetComp, "<dictcomp>": ast.DictComp}
_INLINED = tuple(_COMPREHENSIONS.values()) if sys.version_info >= (3, 12) else ()
_WITH_A_FRAME = _COMPREHENSIONS | {"<genexpr>": ast.GeneratorExp}
_PARSERS = ("click", "fire", "typer")  # they call `main` once, but from a loop
_TRIES_BATCH_SIZES = "accelerate.utils.memory"


class CallSite(NamedTuple):
    """Where the script calls a training."""

    name: str | None  # a digest, or None if it may be the same in two turns of a loop
    variables: dict[str, str]  # digests of those that the loops around the call have set in this turn
    program: dict[str, str]  # digests that show an edit


def describe(**hyperparameters: Any) -> CallSite:
    """Describes the script's calls that have led to the adapter.

    The name covers those calls and the variables that the loops around them count with. A function's arguments count
    too if its caller does not name it, as with `map`. Only numbers, strings and paths do. In a loop, the
    `hyperparameters` that the framework has been given count as variables.
    """
    places, caller, found = [], "", dict[str, str]()
    # A thread's stack does not show the loop that has started it, as in a sweep's agent.
    is_in_a_loop = threading.current_thread() is not threading.main_thread()
    has_a_name = not is_in_a_loop
    for frame, line in reversed(list(walk_stack(sys._getframe(1)))):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(f"{__package__}."):
            break
        if not (is_framework(module) or module.partition(".")[0] in _PARSERS):
            call = _Call(frame, line)
            places.append(call.place(with_arguments=f"{frame.f_code.co_name}(" not in caller))
            if not is_installed(module):
                found |= call.variables(is_in_a_loop)
            is_in_a_loop, has_a_name = is_in_a_loop or bool(call.turns), has_a_name and all(call.turns)
        is_in_a_loop |= module == _TRIES_BATCH_SIZES
        caller = linecache.getline(frame.f_code.co_filename, line)
    found |= variables.digests_of(hyperparameters) if is_in_a_loop else {}
    return CallSite(digests.of(places) if has_a_name else None, found, edits.read_program())


class _Call:
    """One of the calls on the stack, with the loops around it in its own function."""

    def __init__(self, frame: FrameType, line: int) -> None:
        self._frame, self._code, self._line = frame, frame.f_code, line
        self._nodes, self._known = _nodes_of(frame), locals_of(frame)
        self._arguments = inspect.getargs(self._code).args
        kinds: Any = (ast.For, ast.While, _INLINED, _WITH_A_FRAME.get(self._code.co_name, ()))
        loops = (node for node in self._nodes if isinstance(node, kinds))
        self._loops = [loop for loop in loops if loop.lineno <= line <= loop.end_lineno]
        # Without a source, any line may be in a loop.
        self.turns = [_turn(loop, self._known) for loop in self._loops] if self._nodes else [{}]

    def place(self, with_arguments: bool) -> str:
        """Returns text that differs between the function's calls, and between the turns of its loops."""
        passed = _plain_values(self._known, self._arguments if with_arguments else ())
        passed = {name: value for name, value in passed.items() if not is_stamp(self._known[name])}
        return f"{Path(self._code.co_filename).name}:{self._line}:{self._frame.f_lasti} {passed} {self.turns}"

    def variables(self, is_called_in_a_loop: bool) -> dict[str, str]:
        """Returns digests of the variables that this turn of the outermost loop has set before the call."""
        first = 0 if is_called_in_a_loop else min((loop.lineno for loop in self._loops), default=self._line)
        names = [*(self._arguments if is_called_in_a_loop else ()), *_assigned(self._nodes, range(first, self._line))]
        found = variables.digests_of({name: self._known[name] for name in names if name in self._known})
        return {f"{path} in {self._code.co_name}": digest for path, digest in found.items()}


def _nodes_of(frame: FrameType) -> list[Any]:
    """Returns the syntax nodes of the frame's function, and none if its source can't be read."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:  # the file is being edited
        return []
    first, last = frame.f_code.co_firstlineno, max(line or 0 for *_, line in frame.f_code.co_lines())
    return [node for node in ast.walk(tree) if first <= getattr(node, "lineno", 0) <= last]


def _assigned(nodes: list[Any], lines: range) -> list[str]:
    """Returns the variables that those lines assign to, as a whole or in part."""
    targets = (node for node in nodes if node.lineno in lines and isinstance(getattr(node, "ctx", None), ast.Store))
    return sorted({name for target in targets for name in _names(target)})


def _turn(loop: ast.AST, known: dict[str, Any]) -> dict[str, str]:
    """Returns the variables that name the loop's turn, and none if only an object may differ from turn to turn."""
    match loop:
        case ast.While(test=test):
            return _plain_values(known, _names(test))
        case ast.For(target=ast.Tuple(elts=[count, item]), iter=ast.Call(func=ast.Name(id="enumerate"))):
            names = [*_names(count), *_plain_values(known, _names(item))]
        case _:
            names = [name for part in getattr(loop, "generators", [loop]) for name in _names(part.target)]
    values = _plain_values(known, names, with_flags=True)
    return values if values.keys() == set(names) else {}


def _names(node: ast.AST) -> list[str]:
    return [found.id for found in ast.walk(node) if isinstance(found, ast.Name)]


def _plain_values(known: dict[str, Any], names: Iterable[str], with_flags: bool = False) -> dict[str, str]:
    values = {name: known[name] for name in names if isinstance(known.get(name), _PLAIN)}
    return {name: str(value) for name, value in values.items() if with_flags or type(value) is not bool}
