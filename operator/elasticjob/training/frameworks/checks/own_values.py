"""Decides which of the values that differ by rank each virtual rank can keep for itself, so that a loss may use them.

Hooks run once in a process, and so see only one rank's. A value therefore qualifies only if no hook can reach it. Here
a hook is any function of the script that a pass does not run.
"""

import ast
import functools
from collections.abc import Collection
from types import CodeType
from typing import Any

from torch import Tensor

from elasticjob.training.callers import source_of
from elasticjob.training.errors import NeedsFullSize
from elasticjob.training.frameworks.checks import decisions, taint
from elasticjob.training.frameworks.patches import is_a
from elasticjob.training.frameworks.script_state.containers import KINDS
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.script_state.values import BUFFER, Name
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.model_state.replica import Replica

_OF_EVALUATIONS = ("validation_step", "test_step", "predict_step", "prediction_step")  # which each rank runs


class OwnValues:
    """Reads the script's source for one training's probes."""

    def __init__(self, state: ScriptState, ranks: VirtualRanks, replica: Replica, ddp: Any) -> None:
        self._state, self._ranks, self._replica = state, ranks, replica
        # DDP broadcasts buffers as each forward call begins, and only under Lightning is a pass just one such call.
        self._may_keep_buffers = ddp is None or not ddp.broadcast_buffers or is_a(ddp.module, "LightningModule")
        self._copies: dict[tuple[Name, int], set[str]] = {}

    def find_use(self, name: Name, pass_functions: dict[CodeType, bool]) -> str | None:
        """Returns the place at which that value reaches the loss, or one that a hook works out from it does."""
        word = self._state.values.in_source(name)
        return taint.find_use(pass_functions, {word, *self._copies_of(name, pass_functions)})

    def claim(self, used: set[Name], pass_functions: dict[CodeType, bool]) -> set[Name]:
        """Has the ranks keep those of the `used` values that they can, and returns all that they keep.

        Raises `NeedsFullSize` in a first step below that size, since each rank's value may differ from the start.
        """
        own, values = self._ranks.values, self._state.values
        if new := used - own.needed - self._state.constants_by_rank:
            hooks = [code for code in self._hooks(pass_functions) if code.co_name not in _OF_EVALUATIONS]
            reached = {found for code in hooks for found in decisions.reached_from(code, list(pass_functions))}
            words = {word for code in reached for word in _words_in(code)}
            eligible = {name for name in new if values.in_source(name) not in words and self._can_be_swapped(name)}
            eligible -= {n for n in eligible if taint.find_use(pass_functions, self._copies_of(n, pass_functions))}
            if eligible == new and not (self._ranks.is_full or self._replica.step):
                raise NeedsFullSize(f"Each rank has to work out its first {values.label(min(eligible))}.")
            own.require(eligible & own.tracked)
        return own.needed

    @functools.cached_property
    def _functions(self) -> list[CodeType]:
        return decisions.functions_of(self._state.found)

    def _copies_of(self, name: Name, pass_functions: Collection[CodeType]) -> set[str]:
        """Returns what the hooks work out from that value. A kept rank is left out, since it often says who logs."""
        if (key := (name, len(pass_functions))) not in self._copies and name not in self._state.constants_by_rank:
            word, is_container = self._state.values.in_source(name), isinstance(self._value_of(name), KINDS)
            self._copies[key] = taint.find_copies(self._hooks(pass_functions), pass_functions, word, is_container)
        return self._copies.get(key, set())

    def _value_of(self, name: Name) -> Any:
        holder, at = self._state.values.place_of(name)
        return holder.get(at)

    def _can_be_swapped(self, name: Name) -> bool:
        """Whether the value is small, and nothing else writes to it in place, as DDP or another name for it would."""
        if not self._state.values.read(name):
            return False
        if name[0] == BUFFER:
            return self._may_keep_buffers
        value, owners = self._value_of(name), self._state.found.owners.values()
        count = sum(found is value for owner in owners for found in owner.space.values())
        return count == 1 or not isinstance(value, (*KINDS, Tensor))

    def _hooks(self, pass_functions: Collection[CodeType]) -> list[CodeType]:
        return [code for code in self._functions if code not in pass_functions]


def _words_in(code: CodeType) -> set[str]:
    """Returns the variables and attributes that a function may use. What it calls, as in `loss.mean()`, is not one."""
    if not (tree := source_of(code)):
        return {dot + name for name in (*code.co_names, *code.co_freevars) for dot in ("", ".")}
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    words: set[str] = set()
    for node in set(ast.walk(tree)) - called:
        match node:
            case ast.Name(id=name):
                words.add(name)
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                words |= {name, f".{name}"}
    return words
