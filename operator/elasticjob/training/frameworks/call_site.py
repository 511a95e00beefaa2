"""Names the call of a framework's training, so that a restarted script's trainings can be told apart."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterable
from pathlib import Path, PurePath
from traceback import walk_stack
from types import FrameType

from elasticjob.training.frameworks.callers import is_framework, is_installed, locals_of
from elasticjob.training.model_state import digests

_PLAIN = (int, float, str, PurePath)
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def describe() -> str | None:
    """Returns a digest of the script's lines that have led to the adapter, and of the variables of the loops there.

    A function's arguments count too if its caller does not name it, as with `map`. Only numbers, strings and paths do.
    It returns None if those may be the same in two turns of a loop.
    """
    places, caller = [], ""
    for frame, line in reversed(list(walk_stack(sys._getframe(1)))):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(f"{__package__}."):
            break
        if not is_framework(module):
            turns = _turns(frame, line)
            if not all(turns) and not is_installed(module):  # a parser of arguments may call `main` from a loop
                return None
            is_named = f"{frame.f_code.co_name}(" in caller
            arguments = {} if is_named else _plain_values(frame, inspect.getargs(frame.f_code).args)
            places.append(f"{Path(frame.f_code.co_filename).name}:{line} {arguments} {turns}")
        caller = linecache.getline(frame.f_code.co_filename, line)
    return digests.of(places)  # an argument may be a secret


def _turns(frame: FrameType, line: int) -> list[dict[str, str]]:
    """Returns the variables that name the turn of each of the function's loops around that line. One may have none."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:  # the file is being edited
        return [{}]
    if not tree.body:  # without the source, any line may be in a loop
        return [{}]
    first = frame.f_code.co_firstlineno
    loops = (node for node in ast.walk(tree) if isinstance(node, _LOOPS))
    return [_turn(loop, frame) for loop in loops if first <= loop.lineno <= line <= (loop.end_lineno or 0)]


def _turn(loop: ast.AST, frame: FrameType) -> dict[str, str]:
    match loop:
        case ast.While(test=test):
            return _plain_values(frame, _names(test))
        case ast.For(target=ast.Tuple(elts=[count, *_]), iter=ast.Call(func=ast.Name(id="enumerate"))):
            names = _names(count)
        case _:
            names = [name for part in getattr(loop, "generators", [loop]) for name in _names(part.target)]
    values = _plain_values(frame, names, with_flags=True)
    return values if values.keys() == set(names) else {}  # or only an object may differ from turn to turn


def _names(node: ast.AST) -> list[str]:
    return [found.id for found in ast.walk(node) if isinstance(found, ast.Name)]


def _plain_values(frame: FrameType, names: Iterable[str], with_flags: bool = False) -> dict[str, str]:
    known = locals_of(frame)
    values = {name: known[name] for name in names if isinstance(known.get(name), _PLAIN)}
    return {name: str(value) for name, value in values.items() if with_flags or type(value) is not bool}
