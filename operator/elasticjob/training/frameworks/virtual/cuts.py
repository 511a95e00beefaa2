"""Reads the script's source to tell whether its data may depend on its rank.

It serves a job that begins with a single node, which has no other to compare its samples with. So every use of the rank
counts, unless it is known to be harmless.
"""

import ast
import linecache
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from traceback import walk_stack

from elasticjob.training import callers

_OF_A_NODE = {"NODE_RANK", "GROUP_RANK", "node_rank"}
_RANKS = {"RANK", "ROLE_RANK", "get_rank", "get_global_rank", "global_rank", "process_index", *_OF_A_NODE}
_IS_FIRST = {"is_main_process", "is_global_zero", "is_world_process_zero", "should_save", "split_between_processes"}
_CONVERTS = {"int", "str", "bool", "get", "getenv", "getattr"}
_CHANGES_A_LIST = {"append", "extend", "insert", "pop", "remove", "reverse", "sort", "shuffle"}
_HARMLESS_CALLS = (  # the global seeds and the samplers have checks of their own
    r"print|tqdm\.write|os\.environ\.setdefault|(.*\.)?(_?log(ger|ging)?|warnings|wandb)\..*"
    r"|([\w.]*\.)?(\w*Sampler|init_process_group|(set_)?device|to|cuda|set_seed|seed_everything)"
    r"|(torch|torch\.cuda|random|np\.random|numpy\.random)\.(manual_)?seed(_all)?"
)
_HARMLESS_NAMES = {"device_map", "device_id", "device_ids", "map_location", "worker_init_fn", "disable", "verbose"}
_AFTER_LOADING = r"forward|compute_(loss|metrics)|on_\w+|\w+_step"

_Scopes = tuple[ast.AST | None, ...]  # the functions around a node, after None for the module


def place_in_script(only_by_node: bool, of_a_stream: bool) -> str | None:
    """Returns the first such place in the loaded modules. An installed package counts only if it runs the script."""
    frames = list(walk_stack(sys._current_frames()[threading.main_thread().ident or 0]))
    running = {(frame.f_globals.get("__package__") or "").partition(".")[0] for frame, _ in frames}
    trees = {}
    for name, module in list(sys.modules.items()):
        is_running = name.partition(".")[0] in running and not callers.is_framework(name)
        if (is_running or not callers.is_installed(name)) and (file := vars(module).get("__file__")):
            with suppress(SyntaxError, ValueError):
                trees[file] = ast.parse("".join(linecache.getlines(file)))
    for frame, line in frames:
        if tree := trees.get(frame.f_code.co_filename):
            drop_what_follows(tree, frame.f_code.co_name, line)
    return place_in(trees, only_by_node, of_a_stream)


def drop_what_follows(tree: ast.Module, function: str, line: int) -> None:
    """Removes the statements that a running function has yet to reach, which come too late to pick any data."""
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == function)
    around = (node for node in functions if node.lineno <= line <= (node.end_lineno or 0))
    if running := tree if function == "<module>" else next(around, None):
        running.body = [statement for statement in running.body if statement.lineno <= line]


def place_in(trees: Mapping[str, ast.AST], only_by_node: bool = False, of_a_stream: bool = False) -> str | None:
    """Returns the first line of those files at which the rank may pick data.

    With `of_a_stream`, the two ways in which a stream may take its share don't count.
    """
    calls = (node for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args)
    sent = (call.args[0] for call in calls if _name(call.func).startswith("broadcast"))
    uses, known = _Uses(only_by_node, of_a_stream, {_name(getattr(own, "target", own)) for own in sent}), None
    while known != (known := len(uses.variables)):  # a function may come before a variable that it uses
        for file, tree in trees.items():
            if line := next(uses.lines_in(tree, (None,)), None):
                return f"{Path(file).name}:{line}"
    return None


class _Uses:
    """Follows the rank into variables by their names, and finds where those are used."""

    def __init__(self, only_by_node: bool, of_a_stream: bool, shared: set[str]) -> None:
        """`shared` has the variables that are broadcast, and so are the same on all ranks."""
        self._shared = shared
        self._only_by_node, self._sources = only_by_node, _OF_A_NODE if only_by_node else _RANKS | _IS_FIRST
        self._later = re.compile(_AFTER_LOADING + "|__iter__|__next__" * of_a_stream)
        self._harmless = re.compile(_HARMLESS_CALLS + "|.*split_dataset_by_node" * of_a_stream)
        self.variables: set[tuple[ast.AST | None, str]] = set()  # that depend on the rank, each with its scope

    def lines_in(self, node: ast.AST, scopes: _Scopes, is_chosen: bool = False) -> Iterator[int]:
        """Yields the lines of the uses that count. `is_chosen` says that a test of the rank has led to the node."""
        if isinstance(node, ast.Assert | ast.Raise):
            return
        if isinstance(node, ast.FunctionDef):
            if self._later.fullmatch(node.name):
                return
            is_global = any(isinstance(statement, ast.Global | ast.Nonlocal) for statement in node.body)
            scopes = (*scopes, None if is_global else node)
        if isinstance(node, ast.stmt) and any(self._counts(part, scopes, is_chosen) for part in _one_by_one(node)):
            yield node.lineno
        is_chosen |= isinstance(node, ast.If) and self._has_rank(node.test, scopes)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from self.lines_in(child, scopes, is_chosen)

    def _counts(self, statement: ast.stmt, scopes: _Scopes, is_chosen: bool) -> bool:
        """Judges a statement without its body, and takes note of the variables that it sets from the rank."""
        if isinstance(statement, ast.ImportFrom):
            known = self._sources | {name for scope, name in self.variables if scope is None}
            self.variables |= {
                (None, alias.asname) for alias in statement.names if alias.asname and alias.name in known
            }
        parts = list(self._parts_of(statement))
        has_rank = any(self._is_rank(part, scopes) for part in parts)
        if not (has_rank or is_chosen):
            return False
        targets = [part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store | ast.Del)]
        for target in targets:
            if isinstance(target, ast.Name | ast.Attribute) and _name(target) not in self._shared:
                self.variables.add((scopes[-1] if isinstance(target, ast.Name) else None, _name(target)))
        if any(map(_is_read_elsewhere, targets)):
            return True
        if is_chosen:  # such as logging or saving on rank 0
            is_a_jump = isinstance(statement, ast.Return | ast.Break | ast.Continue)
            return is_a_jump or any(isinstance(part, ast.Yield) or _name(part) in _CHANGES_A_LIST for part in parts)
        is_kept = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.If)
        return not is_kept or any(self._is_given_rank(part, scopes) for part in parts)

    def _is_given_rank(self, node: ast.AST, scopes: _Scopes) -> bool:
        """Whether it is a call or an index that gets the rank, and does more than to ask for it or convert it."""
        if isinstance(node, ast.Subscript):
            return _name(node.value) != "environ" and self._has_rank(node.slice, scopes)
        is_plain = not isinstance(node, ast.Call) or _name(node.func) in _CONVERTS | _RANKS | _IS_FIRST
        return not is_plain and self._has_rank(node, scopes)

    def _has_rank(self, node: ast.AST, scopes: _Scopes) -> bool:
        return any(self._is_rank(part, scopes) for part in self._parts_of(node))

    def _is_rank(self, node: ast.AST, scopes: _Scopes) -> bool:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Div) and self._only_by_node:
            return any(re.search("rank$|process_index", _name(part), re.IGNORECASE) for part in ast.walk(node.left))
        if isinstance(node, ast.Constant):
            return node.value in self._sources
        if not (isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)):
            return False
        name, visible = _name(node), scopes if isinstance(node, ast.Name) else (None,)
        is_lightnings = name == "rank" and _name(getattr(node, "value", node)) == "rank_zero_only"
        is_source = name in self._sources or (is_lightnings and not self._only_by_node)
        return is_source or any((scope, name) in self.variables for scope in visible)

    def _parts_of(self, root: ast.AST) -> Iterator[ast.AST]:
        """Yields a statement's or an expression's nodes, without other statements and without what is harmless."""
        waiting = [root]
        while waiting:
            if not self._is_harmless(node := waiting.pop()):
                yield node
                waiting += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt)]

    def _is_harmless(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            cuts = (isinstance(part, ast.Slice) or _name(part) in ("range", "shard") for part in ast.walk(node))
            return bool(self._harmless.fullmatch(ast.unparse(node.func))) and not any(cuts)
        if isinstance(node, ast.Assign):
            return all(_name(getattr(target, "slice", target)) in _HARMLESS_NAMES for target in node.targets)
        if isinstance(node, ast.Compare):  # as in `"RANK" in os.environ`
            return _name(node.comparators[0]) == "environ"
        return isinstance(node, ast.keyword) and node.arg in {"device", *_HARMLESS_NAMES}


def _one_by_one(statement: ast.stmt) -> list[ast.stmt]:
    """Splits `a, b = c, d` into two assignments."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return [ast.Assign([target], value) for target, value in zip(targets, values, strict=True)]
    return [statement]


def _is_read_elsewhere(target: ast.AST) -> bool:
    """Whether it is an item or an attribute, which a framework may read, other than one that just keeps the rank."""
    if isinstance(target, ast.Attribute):
        return not (_name(target.value) == "self" and re.search("rank|^is_|process", target.attr))
    return isinstance(target, ast.Subscript) and _name(target.value) != "environ"


def _name(node: ast.AST) -> str:
    """Returns the last name of a variable or an attribute, or a text constant."""
    name = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", getattr(node, "id", ""))
    return name if isinstance(name, str) else ""
