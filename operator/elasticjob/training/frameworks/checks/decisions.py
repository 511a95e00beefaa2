"""Finds the variables that a script may use to set its learning rates, scale its gradients or stop training.

It reads the script's code, because a decision that comes too late or never can't be observed at run time.
"""

import ast
import dis
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from elasticjob.training.callers import is_the_scripts, source_of
from elasticjob.training.frameworks.script_state.owners import Found

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_WRITTEN = ("param_groups", "grad")
_STOPS = ("should_stop", "should_training_stop", "should_epoch_stop")


def names_that_decide(found: Found) -> set[str]:
    """Returns the names read by the script's schedules, by the methods that `_decides` finds, and by all they call."""
    objects = [value for _, value in found.objects.values()]
    schedulers = [value for value in objects if hasattr(value, "get_last_lr") and not isinstance(value, type)]
    schedules = [schedule for scheduler in schedulers for schedule in getattr(scheduler, "lr_lambdas", ())]
    methods, functions = [*_methods(value for value in objects if isinstance(value, type))], functions_of(found)
    deciding = [*_own_functions(schedules), *_methods(map(type, (*schedulers, *schedules)))]
    deciding += [method for method in methods if any(map(_decides, reached_from(method, functions)))]
    reached = {found for code in deciding for found in reached_from(code, functions)}
    steps = (step for code in reached for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname in _LOADS}


def functions_of(found: Found) -> list[CodeType]:
    """Returns the code of the script's functions and methods. Of a constructor, it has the inner functions alone."""
    kinds = [value for _, value in found.objects.values() if isinstance(value, type)]
    constructors = _own_functions(vars(base).get("__init__") for kind in kinds for base in kind.__mro__)
    inner = [constant for code in constructors for constant in code.co_consts if isinstance(constant, CodeType)]
    inner = [code for code in inner if not code.co_name.endswith(("comp>", "<genexpr>"))]  # which have already run
    modules = (owner.space for key, owner in found.owners.items() if key.startswith("module "))
    return [*_methods(kinds), *inner, *_own_functions(value for space in modules for value in space.values())]


def _methods(kinds: Iterable[type]) -> Iterator[CodeType]:
    bases = {base for kind in kinds for base in kind.__mro__}
    members = (member for base in bases for name, member in vars(base).items() if name != "__init__")
    return _own_functions(member.fget if isinstance(member, property) else member for member in members)


def _own_functions(values: Iterable[Any]) -> Iterator[CodeType]:
    for value in values:
        function = value.func if type(value).__name__ == "partial" else value
        while isinstance(function, FunctionType):
            if is_the_scripts(function):
                yield function.__code__
            function = getattr(function, "__wrapped__", None)


def reached_from(code: CodeType, functions: list[CodeType]) -> list[CodeType]:
    """Returns `code`, the code nested in it, and those of `functions` that it names, directly or indirectly."""
    reached = [code]
    for own in reached:  # the list grows during the loop
        inner = [constant for constant in own.co_consts if isinstance(constant, CodeType)]
        named = [function for function in functions if function.co_name in _names(own)]
        reached += [found for found in {*inner, *named} if found not in reached]
    return reached


def _decides(code: CodeType) -> bool:
    """Whether the code stops training, steps a scheduler with a value, or writes to param_groups or to gradients."""
    if not _names(code) & {*_STOPS, *_WRITTEN, "step"}:
        return False
    if not (tree := source_of(code)):
        return True
    nodes = list(ast.walk(tree))
    written = set(_WRITTEN)
    for node in nodes:
        if isinstance(node, ast.For) and _words(node.iter) & written:
            written |= _words(node.target)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and _words(node.value) & written:
            written.add(node.targets[0].id)
    return any(_is_decision(node, written) for node in nodes)


def _is_decision(node: ast.AST, written: set[str]) -> bool:
    """Whether the node is such a stop, step or write. `written` has the names for param_groups and gradients."""
    match node:
        case ast.Attribute(attr=name, ctx=ast.Store()):
            return name in (*_STOPS, "grad")
        case ast.Subscript(value=holder, ctx=ast.Store()):
            return bool(_words(holder) & written)
        case ast.Call(func=ast.Attribute(value=holder, attr="step")):
            return bool(node.args or node.keywords) and any("sched" in word.lower() for word in _words(holder))
        case ast.Call(func=ast.Attribute(value=holder, attr=name)):
            return (name == "update" or name.endswith("_")) and bool(_words(holder) & written)
    return False


def _words(tree: ast.AST) -> set[str]:
    return {getattr(node, "id", "") or getattr(node, "attr", "") for node in ast.walk(tree)} - {""}


def _names(code: CodeType) -> set[str]:
    return {*code.co_names, *code.co_freevars}
