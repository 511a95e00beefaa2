"""Reads the script's source to tell whether it picks its data by its rank.

It serves a job that begins with a single process, which has no other to compare its samples with.
"""

import ast
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from elasticjob.training import callers

_RANKS = {"RANK", "NODE_RANK", "GROUP_RANK", "get_rank", "global_rank", "node_rank", "process_index"}
_PICKS = re.compile(r"shard|split|select|subset|range|slice|chunk|skip|take|load|read|open$|glob|data", re.IGNORECASE)
_NEVER_PICKS = re.compile(r"sampler|dataloader|seed|thread", re.IGNORECASE)
_AFTER_LOADING = re.compile(r"forward|compute_\w+|on_\w+|\w+_step")


def place_in_script() -> str | None:
    """Returns the first such place in the modules that the script has loaded, other than installed ones."""
    for name, module in list(sys.modules.items()):
        if not callers.is_installed(name) and (file := vars(module).get("__file__")):
            with suppress(SyntaxError, ValueError):
                if line := line_in("".join(linecache.getlines(file))):
                    return f"{Path(file).name}:{line}"
    return None


def line_in(source: str) -> int | None:
    """Returns the first line that uses the rank as an index, as a remainder, or in a call that picks data."""
    nodes, names = list(_while_loading(ast.parse(source))), set(_RANKS)

    def uses_rank(node: ast.AST) -> bool:
        if isinstance(node, ast.Compare):  # `rank == 0` only says who prepares or logs
            return False
        if isinstance(node, ast.Call) and _NEVER_PICKS.search(_name(node.func)):
            return False
        is_a_variable = not isinstance(node, ast.Constant) or _name(node) in _RANKS
        return (is_a_variable and _name(node) in names) or any(map(uses_rank, ast.iter_child_nodes(node)))

    def picks(node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript):
            return _name(node.value) != "environ" and uses_rank(node.slice)
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            return any(isinstance(getattr(side, "op", None), ast.Mod) for side in sides) and any(map(uses_rank, sides))
        return isinstance(node, ast.Call) and bool(_PICKS.search(_name(node.func))) and uses_rank(node)

    for _ in range(2):  # a function may come before the variable that it uses
        for node in nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                names.update(_name(target) for target, value in _assignments(node) if uses_rank(value))
                names.discard("")
    return min((getattr(node, "lineno", 0) for node in nodes if picks(node)), default=None)


def _while_loading(node: ast.AST) -> Iterator[ast.AST]:
    if not (isinstance(node, ast.FunctionDef) and _AFTER_LOADING.fullmatch(node.name)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _while_loading(child)


def _assignments(node: ast.Assign | ast.AnnAssign) -> Iterator[tuple[ast.AST, ast.AST]]:
    for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
        if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
            yield from zip(target.elts, node.value.elts, strict=False)
        elif node.value:
            yield from ((part, node.value) for part in getattr(target, "elts", [target]))


def _name(node: ast.AST) -> str:
    """Returns the last name of a variable or an attribute, or a text constant."""
    name = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", getattr(node, "id", ""))
    return name if isinstance(name, str) else ""
