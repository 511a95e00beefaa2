"""Finds whether a value that differs by rank can reach a pass's loss, by a taint analysis of the pass's source.

A probe sees only what the pass does at one step. The source also has the branches that it takes at others.
"""

import ast
import builtins
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from elasticjob.training import callers

_UPDATES = ("append", "extend", "add", "update")
_DECORATORS = ("torch.utils._contextlib", "torch.amp", "contextlib")
_ROUNDS = 3  # over all functions, since a later statement may taint what an earlier one reads


@contextmanager
def tracing(functions: dict[CodeType, bool]) -> Iterator[None]:
    """Records the script's functions that run inside the block, each with whether it is an entry point.

    That is one which a framework calls, or which is not called by its name. Its result can't be followed further.
    """

    def note(frame: FrameType, *_: Any) -> None:
        if not callers.is_framework(_module_of(frame)):
            caller = next(
                found for found, _ in walk_stack(frame.f_back) if not _module_of(found).startswith(_DECORATORS)
            )
            is_entry = callers.is_framework(_module_of(caller)) or frame.f_code.co_name not in caller.f_code.co_names
            functions[frame.f_code] = functions.get(frame.f_code, False) or is_entry

    before = sys.gettrace()  # unlike a profiler, a debugger's function can be put back
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(before)


def find_use(functions: dict[CodeType, bool], names: set[str]) -> str | None:
    """Returns the place at which one of those reaches an entry point's result or a backward pass, or None."""
    tainted = set(names)
    parsed = [_Function(code, is_entry, tainted) for code, is_entry in functions.items()]
    places = [function.follow() for _ in range(_ROUNDS) for function in parsed]
    return next(filter(None, places), None)


def find_copies(hooks: Collection[CodeType], others: Collection[CodeType], name: str, is_container: bool) -> set[str]:
    """Returns the variables and attributes that the hooks work out from that one. They may call the `others`."""
    tainted = {name}
    of_hooks = [_Function(code, False, tainted, is_hook=True) for code in hooks]
    for function in of_hooks:
        function.known_calls = {code.co_name for code in (*hooks, *others)}
    of_others = [_Function(code, False, tainted) for code in others]
    if is_container and all(function.grows_evenly(name) for function in of_others):
        for function in of_hooks:
            function.ignore_length_of(name)
    for function in [*of_hooks, *of_others] * _ROUNDS:
        function.follow()
    return {stored for function in of_hooks for stored in function.stored}


class _Function:
    """Follows tainted values through one function.

    `tainted` is shared among all. It has "name" for a global, ".name" for an attribute and "name()" for a result.
    """

    def __init__(self, code: CodeType, is_entry: bool, tainted: set[str], is_hook: bool = False) -> None:
        self._lasting = {"self", *(code.co_varnames[: code.co_argcount] if is_hook else ())}  # the model, say
        self._is_hook = is_hook
        self.known_calls: set[str] = set()  # the script's functions, whose results are followed by their names
        self._ignored: set[ast.AST] = set()
        self.stored: set[str] = set()  # what it has tainted that outlasts the call
        self._code, self._is_entry, self._tainted = code, is_entry, tainted
        self._locals, self._tainted_locals = {*code.co_varnames, *code.co_cellvars}, set[str]()
        tree = callers.source_of(code)
        self._body = tree.body[0].body if tree and isinstance(tree.body[0], ast.FunctionDef) else []

    def grows_evenly(self, name: str) -> bool:
        """Whether it adds to that list only with an `append` that each call comes to, or each in training mode."""
        may_have_left = False
        for statement in _without_mode_tests(self._body):
            nodes = list(ast.walk(statement))
            changes = [node for node in nodes if _is_named(_changed_by(node), name)]
            is_plain = isinstance(statement, ast.Expr) and not may_have_left
            if any(not is_plain or getattr(node, "attr", "") != "append" for node in changes):
                return False
            may_have_left |= any(isinstance(node, ast.Return) for node in nodes)
        return True

    def ignore_length_of(self, name: str) -> None:
        """Takes `len()` and a test for emptiness for no use of that list, since each rank's has an item a batch."""
        for node in (node for statement in self._body for node in ast.walk(statement)):
            match node:
                case ast.If(test=found) | ast.UnaryOp(ast.Not(), found) | ast.Call(ast.Name("len"), [found]):
                    if _is_named(found, name):
                        self._ignored.add(found)

    def follow(self) -> str | None:
        lines = [line for statement in self._body for line in self._follow(statement, is_conditional=False)]
        return f"{Path(self._code.co_filename).name}:{self._code.co_firstlineno + lines[0] - 1}" if lines else None

    def _follow(self, node: ast.AST, is_conditional: bool) -> Iterator[int]:
        """Taints what the statement writes, and yields its line if it hands a tainted value on."""
        children = list(ast.iter_child_nodes(node))
        blocks = [child for child in children if isinstance(child, ast.stmt | ast.excepthandler | ast.match_case)]
        if isinstance(node, ast.Return) and node.value:
            children = [_loss_in(node.value)]
        is_tainted = is_conditional or any(self._reads(child) for child in children if child not in blocks)
        if is_tainted:
            yield from self._propagate(node)
        for block in blocks:
            yield from self._follow(block, is_tainted)

    def _propagate(self, node: ast.AST) -> Iterator[int]:
        match node:
            case ast.Assign(targets=targets):
                self._taint(*targets)
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target) | ast.For(target=target):
                self._taint(target)
            case ast.Return(value=ast.expr(lineno=line)) if self._is_entry:
                yield line
            case ast.Return(value=ast.expr()):
                name = self._code.co_name
                self._tainted |= {f"{name}()", name, f".{name}"}  # a call by that name, or a property
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr=name), lineno=line)) if name.endswith("backward"):
                yield line
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=holder, attr=name))):
                if name in _UPDATES or name.endswith("_"):
                    self._taint(holder)

    def _reads(self, node: ast.AST) -> bool:
        if node in self._ignored:
            return False
        match node:
            case ast.Call(func=called) if "forward()" in self._tainted and self._may_be_a_module(called):
                return True
            case ast.Name(id=name, ctx=ast.Load()):
                return name in (self._tainted_locals if name in self._locals else self._tainted)
            case ast.Attribute(value=holder, attr=name, ctx=ast.Load()) if f".{name}" in self._tainted:
                return self._lasts(holder) or self._reads(holder)
            case ast.Call(func=ast.Attribute(value=holder, attr=name)):  # `x.sum()` does not read a meter's `sum`
                return f"{name}()" in self._tainted or any(map(self._reads, (holder, *node.args, *node.keywords)))
        return any(map(self._reads, ast.iter_child_nodes(node)))

    def _may_be_a_module(self, node: ast.expr) -> bool:
        """Whether a hook's call of that may be one of `forward`, as `model(x)` and `self.encoder(x)` are."""
        root = node
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if not (self._is_hook and isinstance(root, ast.Name)) or hasattr(Tensor, getattr(node, "attr", "")):
            return False
        if getattr(node, "attr", root.id) in self.known_calls:
            return False
        return root.id in self._locals or (root is node and not hasattr(builtins, root.id))

    def _lasts(self, node: ast.expr) -> bool:
        """Whether the object outlasts the pass, as `self` and its parts do, and a model's output does not."""
        if isinstance(node, ast.Attribute | ast.Subscript):
            return self._lasts(node.value)
        return isinstance(node, ast.Name) and node.id not in self._locals - self._lasting

    def _taint(self, *targets: ast.expr) -> None:
        for target in targets:
            match target:
                case ast.Name(id=name):
                    (self._tainted_locals if name in self._locals else self.stored).add(name)
                case ast.Attribute(value=holder, attr=name) if self._lasts(holder):
                    self.stored.add(f".{name}")
                case ast.Call(func=ast.Attribute(value=holder)) | ast.Attribute(value=holder) | ast.Subscript(holder):
                    self._taint(holder)
                case ast.Tuple(elts=items):
                    self._taint(*items)
        self._tainted |= self.stored


def _without_mode_tests(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields the statements, and in place of a `with` or an `if self.training`, those inside it."""
    for statement in statements:
        match statement:
            case ast.With(body=body) | ast.If(ast.Attribute(attr="training"), body, []):
                yield from _without_mode_tests(body)
            case _:
                yield statement


def _changed_by(node: ast.AST) -> ast.AST | None:
    """Returns the container to which that node adds, or which it replaces."""
    match node:
        case ast.Attribute(value=holder, attr=name) if name in _UPDATES:
            return holder
        case ast.Subscript(value=holder, ctx=ast.Store()):
            return holder
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return node
    return None


def _is_named(node: ast.AST | None, name: str) -> bool:
    return name in (getattr(node, "id", None), f".{getattr(node, 'attr', '')}")


def _loss_in(result: ast.expr) -> ast.expr:
    """Returns a dictionary's "loss", which is all that the frameworks train on, and any other result whole."""
    items = zip(result.keys, result.values, strict=True) if isinstance(result, ast.Dict) else ()
    return next((value for key, value in items if getattr(key, "value", None) == "loss"), result)


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
