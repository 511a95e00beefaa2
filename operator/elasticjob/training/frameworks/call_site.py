"""Names the call of a framework's training, so that a restarted script's trainings can be told apart."""

import ast
import linecache
import sys
from pathlib import Path
from traceback import walk_stack
from types import FrameType

from elasticjob.training.frameworks.callers import is_framework, is_installed

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def describe() -> str | None:
    """Returns the script's lines that have led to the adapter, with the variables of the loops around them.

    It returns None if one of those loops has no number or string that tells its turns apart.
    """
    places = []
    for frame, line in reversed(list(walk_stack(sys._getframe(1)))):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(f"{__package__}."):
            break
        if not is_framework(module):
            turns = [_turn(loop, frame) for loop in _loops_around(frame, line)]
            if not all(turns) and not is_installed(module):  # a parser of arguments may call `main` from a loop
                return None
            places.append(f"{Path(frame.f_code.co_filename).name}:{line} {turns}")
    return " ".join(places)


def _loops_around(frame: FrameType, line: int) -> list[ast.AST]:
    """Returns the loops of the frame's own function that hold that line."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:  # the file is being edited
        return []
    loops = (node for node in ast.walk(tree) if isinstance(node, _LOOPS))
    return [loop for loop in loops if frame.f_code.co_firstlineno <= loop.lineno <= line <= (loop.end_lineno or 0)]


def _turn(loop: ast.AST, frame: FrameType) -> dict[str, int | float | str]:
    """Returns the numbers and strings among a loop's targets, or among the variables of its condition."""
    heads = (
        [loop.test] if isinstance(loop, ast.While) else [part.target for part in getattr(loop, "generators", [loop])]
    )
    names = sorted(node.id for head in heads for node in ast.walk(head) if isinstance(node, ast.Name))
    return {name: value for name in names if isinstance(value := frame.f_locals.get(name), int | float | str)}
