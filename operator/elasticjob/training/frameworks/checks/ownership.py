"""Decides which of the values that differ by rank each virtual rank can keep for itself, so that a loss may use them.

Hooks run once in a process, and so see only one rank's. A value therefore qualifies only if no hook names it.
"""

from collections.abc import Collection, Iterator
from types import CodeType

from elasticjob.training.errors import NeedsFullSize
from elasticjob.training.frameworks.checks import decisions
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.script_state.values import Name
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.model_state.replica import Replica


class Ownership:
    """Answers the probes of one training."""

    def __init__(self, state: ScriptState, ranks: VirtualRanks, replica: Replica) -> None:
        self._state, self._ranks, self._replica = state, ranks, replica

    def claim(self, used: set[Name], of_the_pass: Collection[CodeType]) -> set[Name]:
        """Has the ranks keep those of the values that they can, and returns all that they keep.

        `used` names what may reach the loss, and `of_the_pass` has the functions that a pass runs.
        """
        own, values = self._ranks.values, self._state.values
        if new := used - own.needed - self._state.kept_ranks:
            others = (code for code in decisions.functions_of(self._state.found) if code not in of_the_pass)
            named = {word for code in others for word in _words_in(code)}
            fit = {name for name in new if name[1].rpartition(".")[2] not in named and values.read(name)}
            if fit == new and not (self._ranks.is_full or self._replica.step):  # the ranks may also begin with others
                raise NeedsFullSize(f"The loss uses {values.label(min(fit))}, which each rank keeps for itself.")
            own.require(fit & own.followed)
        return own.needed


def _words_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str):
            yield constant
