"""Finds the values that a script has worked out from its rank while it loaded, such as `self.weight = 1 + rank`.

All virtual ranks of a process see that process's value, so their work must not depend on one.
"""

import ast
import os
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from elasticjob.training.callers import source_of
from elasticjob.training.frameworks.checks import decisions
from elasticjob.training.frameworks.script_state import containers, data_variables
from elasticjob.training.frameworks.script_state.owners import Found, Owner
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.script_state.values import Name
from elasticjob.training.model_state import digests

_OF_EVALUATIONS = ("validation_step", "test_step", "prediction_step")


class Constants(NamedTuple):
    """One process's values, as digests."""

    local_rank: int
    digests: dict[Name, str]
    of_its_device: set[Name]  # those that may only name its GPU


def of_the_script(script: ScriptState) -> Constants:
    """Returns the values that the script's functions mention, and the libraries' settings. Datasets are left out."""
    found, changed = script.found, script.attributes.changed_names()
    codes = (own for code in decisions.functions_of(found) for own in decisions.reached_from(code, []))
    in_use = found.names_in_use | {name for code in codes for name in (*code.co_names, *code.co_freevars)}
    values = {
        (key, name): value
        for key, owner in found.owners.items()
        for name, value in owner.space.items()
        if not (owner.is_data or (key, name) in changed)
        if (name in in_use and name not in owner.framework_names and _is_constant(value, owner))
        or (owner.has_only_numbers and type(value) is float)
    }
    local_rank = int(os.environ["LOCAL_RANK"])
    of_its_device = {name for name, value in values.items() if _may_name_a_device(value, local_rank)}
    return Constants(local_rank, {name: _digest(value) for name, value in values.items()}, of_its_device)


def of_a_collator(collator: Any) -> dict[str, str]:
    """Returns digests of the script's values that a collator can reach, by label."""
    found = (own for own in data_variables.find(collator) if own.is_the_scripts and _is_constant(own.value))
    by_label: dict[str, str] = {}
    for own in found:
        label = f"{own.label}, which the collator uses"
        by_label[label] = by_label.get(label, "") + _digest(own.value)
    return by_label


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


def find_in_evaluations(found: Found, words: Collection[str]) -> str | None:
    """Returns one of those variables or attributes that an evaluation's step uses for more than an `if`, or None."""
    functions = decisions.functions_of(found) if words else []
    steps = [code for code in functions if code.co_name in _OF_EVALUATIONS]
    trees = filter(None, (source_of(code) for step in steps for code in decisions.reached_from(step, functions)))
    return next((word for tree in trees for word in _words_read(tree) if word in words), None)


def _words_read(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(name, ast.Load()):
            yield name
        case ast.Attribute(attr=name, ctx=ast.Load()):
            yield f".{name}"
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.If) and child is node.test):
            yield from _words_read(child)


def _is_constant(value: Any, owner: Owner | None = None) -> bool:
    is_array = type(value) is Tensor or type(value).__name__ == "ndarray"
    return containers.is_plain(value) or (is_array and not (owner and owner.has_only_numbers))  # FSDP1 has views there


def _may_name_a_device(value: Any, local_rank: int) -> bool:
    return (type(value) is int and value == local_rank) or (type(value) is str and value.endswith(str(local_rank)))


def _digest(value: Any) -> str:
    """Returns a digest of a plain value, or of a sample of an array's elements."""
    if isinstance(value, containers.KINDS) and not isinstance(value, set):
        return digests.of([len(value), list(map(_digest, containers.ends(value)))])
    if containers.is_array(value) and getattr(value, "layout", torch.strided) == torch.strided:
        flat = value.reshape(-1)
        return digests.of([len(flat), flat[:: len(flat) // digests.MOST_ELEMENTS + 1]])
    return digests.of(value)
