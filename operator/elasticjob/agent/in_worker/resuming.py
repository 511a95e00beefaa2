"""Finds out whether a script has resumed, in a job that has saved.

It has not if its weights are those that it first trained. Weights that are not seeded differ in each start, so it also
has not if it has read no such weights, and its optimizer has no past.
"""

from enum import Enum, auto
from typing import Any

from elasticjob.agent.in_worker import weights
from elasticjob.agent.in_worker.weights import Contents, Weights
from elasticjob.protocol.records import Round


class Start(Enum):
    """What an optimizer's weights show of how this process has started."""

    UNKNOWN = auto()  # the job has not saved such weights
    RESUMED = auto()
    FIRST_WEIGHTS = auto()
    NOTHING_LOADED = auto()  # on this rank, which may still have got its weights from rank 0


class Resumption:
    """Compares this process with the record of the job's saves."""

    def __init__(self, order: Round) -> None:
        self._first_weights = weights.decode(order.first_weights)
        self._loaded: Contents | None = Contents()  # None once it has loaded something that may be anything

    def note_load(self, contents: Contents | None) -> None:
        if contents is None:
            self._loaded = None
        elif self._loaded:
            self._loaded.shapes |= contents.shapes
            self._loaded.keys |= contents.keys

    def of_optimizer(self, optimizer: Any, current: Weights) -> Start:
        """For an optimizer that has yet to change its weights in this process."""
        if (first := self._first_weights.get(current.layout)) is None:
            return Start.UNKNOWN
        if weights.share_half(first, current.digests):
            return Start.FIRST_WEIGHTS
        if self._loaded is None or current.may_be_in(self._loaded) or _has_a_past(optimizer):
            return Start.RESUMED
        return Start.NOTHING_LOADED

    def of_contents(self, contents: Contents) -> Start:
        """For what a script is about to write over its checkpoint before it has an optimizer."""
        digests = {weights.digest_of(tensor) for tensor in contents.tensors}
        if any(weights.share_half(first, digests) for first in self._first_weights.values()):
            return Start.FIRST_WEIGHTS
        has_loaded = self._loaded is None or self._loaded.shapes & contents.shapes
        return Start.UNKNOWN if has_loaded or not contents.shapes else Start.NOTHING_LOADED


def _has_a_past(optimizer: Any) -> bool:
    """A count of 1 is none, since an empty step may have made the state. A state without a count is a momentum."""
    return any(float(state.get("step", 2)) > 1 for state in optimizer.state.values() if state)
