"""Reads the script's source to tell whether it picks its data by its rank.

It serves a job that begins with a single node, which has no other to compare its samples with.
"""

import ast
import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from elasticjob.training import callers

_OF_A_NODE = {"NODE_RANK", "GROUP_RANK", "node_rank"}
_RANKS = {"RANK", "get_rank", "global_rank", "process_index", *_OF_A_NODE}
_PICKS = re.compile(r"shard|split|shuffle|select|subset|range|slice|chunk|skip|take|load|read|open$|glob|data", re.I)
_NEVER_PICKS = "sampler|dataloader|seed|thread|process_group"
_AFTER_LOADING = r"forward|compute_\w+|on_\w+|\w+_step"
_OF_A_DEVICE = ("device", "device_map", "device_id", "device_ids", "map_location")


def place_in_script(only_by_node: bool, of_a_stream: bool) -> str | None:
    """Returns the first such place in the modules that the script has loaded, other than installed ones."""
    for name, module in list(sys.modules.items()):
        if not callers.is_installed(name) and (file := vars(module).get("__file__")):
            with suppress(SyntaxError, ValueError):
                if line := line_in("".join(linecache.getlines(file)), only_by_node, of_a_stream):
                    return f"{Path(file).name}:{line}"
    return None


def line_in(source: str, only_by_node: bool = False, of_a_stream: bool = False) -> int | None:
    """Returns the first line that uses the rank as an index, as a remainder, or in a call that picks data.

    With `of_a_stream`, the two ways in which a stream may take its share don't count.
    """
    later = re.compile(_AFTER_LOADING + "|__iter__|__next__" * of_a_stream)
    harmless = re.compile(_NEVER_PICKS + "|split_dataset_by_node" * of_a_stream, re.IGNORECASE)
    nodes, sources = list(_while_loading(ast.parse(source), later)), _OF_A_NODE if only_by_node else _RANKS
    names, functions = set(sources), {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}

    def uses_rank(node: ast.AST) -> bool:
        if isinstance(node, ast.Compare) or getattr(node, "arg", None) in _OF_A_DEVICE:  # `rank == 0` says who logs
            return False
        if isinstance(node, ast.Call) and harmless.search(_name(node.func)):
            return False
        known = sources if isinstance(node, ast.Constant) else names
        return _name(node) in known or any(map(uses_rank, ast.iter_child_nodes(node)))

    def picks(node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript):
            return _name(node.value) != "environ" and uses_rank(node.slice)
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
            return any(isinstance(getattr(side, "op", None), ast.Mod) for side in sides) and any(map(uses_rank, sides))
        if not isinstance(node, ast.Call) or harmless.search(name := _name(node.func)):
            return False
        is_given_it = any(keyword.arg in ("rank", "seed") and uses_rank(keyword) for keyword in node.keywords)
        asks_for_it = name == "split_between_processes" and not only_by_node
        return is_given_it or asks_for_it or (bool(_PICKS.search(name)) and uses_rank(node))

    for _ in range(3):  # a function may come before the variable that it uses, and before its call
        for node in nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                names.update(_name(target) for target, value in _assignments(node) if uses_rank(value))
            elif isinstance(node, ast.Call) and (function := functions.get(_name(node.func))):
                parameters = (parameter.arg for parameter in function.args.args if parameter.arg != "self")
                names.update(name for name, value in zip(parameters, node.args, strict=False) if uses_rank(value))
            names.discard("")
    return min((getattr(node, "lineno", 0) for node in nodes if picks(node)), default=None)


def _while_loading(node: ast.AST, later: re.Pattern[str]) -> Iterator[ast.AST]:
    if not (isinstance(node, ast.FunctionDef) and later.fullmatch(node.name)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _while_loading(child, later)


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
