"""Finds the values that a script has worked out from its rank while it loaded, such as `self.weight = 1 + rank`.

All virtual ranks of a process see that process's value, so their work must not depend on one.
"""

import ast
import functools
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from elasticjob.training.callers import is_the_scripts, source_of
from elasticjob.training.frameworks import loading
from elasticjob.training.frameworks.checks import decisions
from elasticjob.training.frameworks.script_state import containers, data_variables
from elasticjob.training.frameworks.script_state.owners import Owner
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.script_state.values import Name
from elasticjob.training.model_state import digests
from elasticjob.training.settings.stamps import is_stamp

WAY_OUT = "Give it the same value on all, and ask for the rank with get_rank() where it is needed"

# The hooks for the training's beginning are left out, since they run before the ranks are compared.
_HOOKS = re.compile(r"on_\w*(epoch|step|batch|backward|grad|evaluate|validation)\w*")
_OF_EVALUATIONS = ("validation_step", "test_step", "prediction_step")
_PRINTS = re.compile(r"print|debug|info|warn(ing)?|error|write|tqdm")


class Constants(NamedTuple):
    """One process's values, as digests."""

    local_rank: int
    digests: dict[Name, str]
    of_its_device: set[Name]  # those that may only name its GPU


def of_the_script(script: ScriptState) -> Constants:
    """Returns the values that the script's functions mention, and the libraries' settings. Datasets are left out."""
    found, changed = script.found, script.attributes.changed_names()
    in_use = found.names_in_use | _names_in(decisions.functions_of(found), [])

    def counts(owner: Owner, name: str, value: Any) -> bool:
        if _is_a_closure(value):  # such as Trainer's `compute_loss_func`
            return name in in_use or name in owner.framework_names
        if owner.has_only_numbers:  # FSDP1 has views of its weights there
            return type(value) is float or (name in in_use and containers.is_plain(value))
        return name in in_use and name not in owner.framework_names and _is_constant(value)

    return _constants(
        {
            (key, name): value
            for key, owner in found.owners.items()
            for name, value in owner.space.items()
            if not (owner.is_data or (key, name) in changed) and counts(owner, name, value)
        }
    )


def of_collators(collators: Iterable[Any]) -> Constants:
    """Returns the script's values that those can reach and that their code mentions, by their paths and labels."""
    variables = list(data_variables.find(*(roots := list(collators))))
    reached = [getattr(found, "__func__", found) for found in (*roots, *(own.value for own in variables))]
    functions = [found.__code__ for found in reached if isinstance(found, FunctionType) and is_the_scripts(found)]
    given = [*reached[: len(roots)], *(own.value for own in variables if own.name in ("func", "__call__"))]
    in_use = _names_in([found.__code__ for found in given if isinstance(found, FunctionType)], functions)
    used = (own for own in variables if own.name in in_use or isinstance(own.holder, functools.partial))
    return _constants(
        {(own.path, own.label): own.value for own in used if own.is_the_scripts and _is_constant(own.value)}
    )


def differing(rows: Collection[Constants]) -> set[Name]:
    """Returns the names whose values differ. A device's name has to be the same only for the same local rank."""
    found = set()
    for name in {name for row in rows for name in row.digests}:
        having = [row for row in rows if name in row.digests]  # rank 0 may have more callbacks
        is_a_device = all(name in row.of_its_device for row in having)
        places = [row.local_rank if is_a_device else 0 for row in having]
        if len({(place, row.digests[name]) for place, row in zip(places, having, strict=True)}) > len(set(places)):
            found.add(name)
    return found


def find_use(script: ScriptState) -> str | None:
    """Returns a sentence on a use of the script's `constants_by_rank` that no probe of a pass would find, or None."""
    values, names = script.values, sorted(script.constants_by_rank)
    for key, name in names:
        if name in (owner := script.found.owners[key]).framework_names and _is_a_closure(owner.space.get(name)):
            return f"The framework calls {values.label((key, name))}"
    by_word = {values.in_source(name): name for name in names}
    functions = decisions.functions_of(script.found) if names else []
    for first in functions:
        if (is_a_hook := bool(_HOOKS.fullmatch(first.co_name))) or first.co_name in _OF_EVALUATIONS:
            trees = filter(None, map(source_of, decisions.reached_from(first, functions)))
            for word in (word for tree in trees for word in _words_read(tree, is_a_hook) if word in by_word):
                holder, at = values.place_of(by_word[word])
                if not (is_a_hook and isinstance(holder.get(at), str)):
                    return f"{first.co_name} uses {values.label(by_word[word])}"
    return None


def _words_read(node: ast.AST, is_a_hook: bool) -> Iterator[str]:
    """Yields the variables and attributes that are used for more than a test or a print. A hook may also name files."""
    match node:
        case ast.Call(ast.Name(called) | ast.Attribute(attr=called)) if _PRINTS.fullmatch(called):
            return
        case ast.JoinedStr() if is_a_hook:
            return
        case ast.Name(name, ast.Load()):
            yield name
        case ast.Attribute(attr=name, ctx=ast.Load()):
            yield f".{name}"
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.If) and child is node.test):
            yield from _words_read(child, is_a_hook)


def _names_in(first: Iterable[CodeType], others: list[CodeType]) -> set[str]:
    codes = (own for code in first for own in decisions.reached_from(code, others))
    return {name for code in codes for name in (*code.co_names, *code.co_freevars)}


def _constants(values: dict[Name, Any]) -> Constants:
    local_rank = int(os.environ["LOCAL_RANK"])
    of_its_device = {name for name, value in values.items() if _may_name_a_device(value, local_rank)}
    return Constants(local_rank, {name: _digest(value) for name, value in values.items()}, of_its_device)


def _is_constant(value: Any) -> bool:
    return containers.is_plain(value) or type(value) is Tensor or type(value).__name__ == "ndarray"


def _is_a_closure(value: Any) -> bool:
    is_inner = (
        isinstance(value, FunctionType) and bool(value.__closure__ or value.__defaults__) and is_the_scripts(value)
    )
    return is_inner or isinstance(value, functools.partial)


def _is_a_time(value: Any) -> bool:
    """Whether it is a clock's reading, or a text with a date in it. Those differ between any two processes."""
    is_since_the_start = type(value) is float and 0 < loading.start.time <= value <= time.monotonic()
    return is_since_the_start or (type(value) in (float, str) and is_stamp(value))


def _may_name_a_device(value: Any, local_rank: int) -> bool:
    return (type(value) is int and value == local_rank) or (type(value) is str and value.endswith(str(local_rank)))


def _digest(value: Any) -> str:
    """Returns a digest of a plain value, or of a sample of an array's elements."""
    if _is_a_time(value):
        return "a time"
    if _is_a_closure(value):
        kept = [own.value for own in data_variables.find(value) if own.holder is value and own.name != "func"]
        return _digest([own for own in (*kept, *(getattr(value, "__defaults__", None) or ())) if _is_constant(own)])
    if isinstance(value, containers.KINDS) and not isinstance(value, set):
        return digests.of([len(value), list(map(_digest, containers.ends(value)))])
    if containers.is_array(value) and getattr(value, "layout", torch.strided) == torch.strided:
        flat = value.reshape(-1)
        return digests.of([len(flat), flat[:: len(flat) // digests.MOST_ELEMENTS + 1]])
    return digests.of(value)
