"""Reads the script's source to tell whether its data may depend on its rank.

It serves a job that begins with a single node, which has no other to compare its samples with. So every use of the rank
counts, unless it is known to be harmless.
"""

import ast
import linecache
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from traceback import walk_stack

from elasticjob.training import callers

_OF_A_NODE = {"NODE_RANK", "GROUP_RANK", "node_rank"}
_RANKS = {"RANK", "ROLE_RANK", "get_rank", "get_global_rank", "global_rank", "process_index", *_OF_A_NODE}
_IS_FIRST = {"is_main_process", "is_global_zero", "is_world_process_zero"}
_CONVERTS = {"int", "str", "bool", "format", "get", "getenv", "getattr", "hasattr", "dict"}  # their results count
_HARMLESS = r"sampler|dataloader|seed|thread|process_group|device$|logg|^(to|cuda)$"
_LOGS = re.compile(r"(print|debug|info|warn|warning|error)(_rank\w+|_once)?|\w+Error")
_OF_A_DEVICE = ("device", "device_map", "device_id", "device_ids", "map_location")
_TAKES_DATA = re.compile("data|trainer$|^fit$", re.IGNORECASE)
_CHANGES_A_LIST = {"append", "extend", "insert", "pop", "remove", "reverse", "sort"}
_AFTER_LOADING = r"forward|compute_\w+|on_\w+|\w+_step"


def place_in_script(only_by_node: bool, of_a_stream: bool) -> str | None:
    """Returns the first such place in the loaded modules. An installed package counts only if it runs the script."""
    frames = walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    running = {(frame.f_globals.get("__package__") or "").partition(".")[0] for frame, _ in frames}
    trees = {}
    for name, module in list(sys.modules.items()):
        is_running = name.partition(".")[0] in running and not callers.is_framework(name)
        if (is_running or not callers.is_installed(name)) and (file := vars(module).get("__file__")):
            with suppress(SyntaxError, ValueError):
                trees[file] = ast.parse("".join(linecache.getlines(file)))
    return place_in(trees, only_by_node, of_a_stream)


def place_in(trees: Mapping[str, ast.AST], only_by_node: bool = False, of_a_stream: bool = False) -> str | None:
    """Returns the first line of those files at which the rank may pick data.

    With `of_a_stream`, the two ways in which a stream may take its share don't count.
    """
    later = re.compile(_AFTER_LOADING + "|__iter__|__next__" * of_a_stream)
    nodes = {node: file for file, tree in trees.items() for node in _while_loading(tree, later)}
    flow = _Flow(list(nodes), only_by_node, _HARMLESS + "|split_dataset_by_node" * of_a_stream)
    places = ((Path(file).name, getattr(node, "lineno", 0)) for node, file in nodes.items() if flow.picks(node))
    return "{}:{}".format(*place) if (place := min(places, default=None)) else None


class _Flow:
    """Follows the rank through variables, attributes and functions, by their names."""

    def __init__(self, nodes: list[ast.AST], only_by_node: bool, harmless: str) -> None:
        self._sources, self._only_by_node = _OF_A_NODE if only_by_node else _RANKS, only_by_node
        self._harmless = re.compile(harmless, re.IGNORECASE)
        self._functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        self._ranks = set(self._sources)  # the names whose values are worked out from the rank
        self._chosen = set() if only_by_node else set(_IS_FIRST)  # those that are set by a test of it
        classes = (node for node in nodes if isinstance(node, ast.ClassDef))
        self._samplers = {node.name for node in classes if any("Sampler" in _name(base) for base in node.bases)}
        known = None
        while known != (known := len(self._ranks) + len(self._chosen)):
            for node in nodes:
                self._follow(node)

    def picks(self, node: ast.AST) -> bool:
        """Whether the node does something with the rank that is not known to be harmless."""
        if isinstance(node, ast.Subscript):
            return _name(node.value) != "environ" and self._has_rank(node.slice)
        if isinstance(node, ast.Compare):
            return not _tests_for_the_first(node) and any(map(self._has_rank, [node.left, *node.comparators]))
        if not isinstance(node, ast.Call):
            return False
        name, arguments = _name(node.func), [*node.args, *node.keywords]
        data = [keyword for keyword in node.keywords if _TAKES_DATA.search(keyword.arg or "")]
        if any(map(self._is_chosen, [*data, *node.args] if _TAKES_DATA.search(name) else data)):
            return True
        if name == "split_between_processes":
            return not self._only_by_node
        is_followed = name in _CONVERTS or name in self._functions
        return not (is_followed or self._is_harmless(node)) and any(map(self._has_rank, arguments))

    def _follow(self, node: ast.AST) -> None:
        for name, value in self._bindings(node):
            if name not in ("", *_OF_A_DEVICE) and self._has_rank(value):
                self._ranks.add(name)
            elif name and self._is_chosen(value):
                self._chosen.add(name)
        if isinstance(node, ast.If) and self._is_chosen(node.test):
            self._chosen.update(filter(None, map(_changed_by, ast.walk(node))))

    def _bindings(self, node: ast.AST) -> Iterable[tuple[str, ast.AST]]:
        if isinstance(node, ast.FunctionDef):
            return ((node.name, part) for part in ast.walk(node) if isinstance(part, ast.Return))
        if isinstance(node, ast.Call) and (function := self._functions.get(_name(node.func))):
            parameters = (parameter.arg for parameter in function.args.args if parameter.arg != "self")
            return [*zip(parameters, node.args, strict=False), *((k.arg or "", k.value) for k in node.keywords)]
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr):
            return ((_changed_by(target), value) for target, value in _assignments(node))
        return ()

    def _has_rank(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Compare) or getattr(node, "arg", None) in _OF_A_DEVICE:
            return False
        if isinstance(node, ast.Call) and self._is_harmless(node):
            return False
        known = self._sources if isinstance(node, ast.Constant) else self._ranks
        return _name(node) in known or any(map(self._has_rank, ast.iter_child_nodes(node)))

    def _is_chosen(self, node: ast.AST) -> bool:
        """Whether a test of the rank decides the value. What a call makes of such a value is not followed."""
        if isinstance(node, ast.Call):
            return _name(node.func) in self._chosen
        is_a_test = isinstance(node, ast.Compare) and self._has_rank(node.left)
        return is_a_test or _name(node) in self._chosen or any(map(self._is_chosen, ast.iter_child_nodes(node)))

    def _is_harmless(self, call: ast.Call) -> bool:
        """A global generator's seed is checked as it is set. One of the script's own may shuffle the data."""
        name, owner = _name(call.func), _name(getattr(call.func, "value", call))
        if name == "manual_seed":
            return owner in ("torch", "cuda", "random")
        return owner == "subprocess" or name in self._samplers or bool(self._harmless.search(name))


def _tests_for_the_first(node: ast.Compare) -> bool:
    """Whether it is a test such as `rank == 0`, which says who logs."""
    numbers = [part for side in node.comparators for part in ast.walk(side) if isinstance(part, ast.expr)]
    is_fixed = all(isinstance(part, ast.Constant | ast.UnaryOp | ast.Tuple | ast.List | ast.Set) for part in numbers)
    return (is_fixed or _name(node.comparators[0]) == "environ") and not isinstance(node.left, ast.BinOp)


def _while_loading(node: ast.AST, later: re.Pattern[str]) -> Iterator[ast.AST]:
    is_logged = isinstance(node, ast.Call) and _LOGS.fullmatch(_name(node.func))
    if not (is_logged or (isinstance(node, ast.FunctionDef) and later.fullmatch(node.name))):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _while_loading(child, later)


def _assignments(node: ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr) -> Iterator[tuple[ast.AST, ast.AST]]:
    for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
        if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
            yield from zip(target.elts, node.value.elts, strict=False)
        elif node.value:
            yield from ((part, node.value) for part in getattr(target, "elts", [target]))


def _changed_by(node: ast.AST) -> str:
    """Returns the name of the variable that the node sets or changes in place, or ""."""
    is_set = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    if isinstance(node, ast.Subscript) and is_set:
        return "" if _name(node.value) == "environ" or _name(node.slice) in _OF_A_DEVICE else _name(node.value)
    if isinstance(node, ast.Attribute) and node.attr in _CHANGES_A_LIST:
        return _name(node.value)
    return _name(node) if is_set else ""


def _name(node: ast.AST) -> str:
    """Returns the last name of a variable or an attribute, or a text constant."""
    name = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", getattr(node, "id", ""))
    return name if isinstance(name, str) else ""
