"""Detects whether a restarted script has resumed from the job's checkpoint.

It has not if its weights are the initial weights that the job recorded. Unseeded weights differ at each start, so it
also has not if it has loaded no tensors of those shapes and its optimizer has no state from earlier steps.
"""

from enum import Enum, auto
from typing import Any

from elasticjob.agent.in_worker import weights
from elasticjob.agent.in_worker.weights import SavedContents, Weights
from elasticjob.protocol.records import Round


class Start(Enum):
    """How this process has started, judging by an optimizer's weights."""

    UNKNOWN = auto()  # the job has not saved such weights
    RESUMED = auto()
    FIRST_WEIGHTS = auto()
    NOTHING_LOADED = auto()  # on this rank, which may still have got its weights from rank 0


class ResumeCheck:
    """Compares this process with the record of the job's saves."""

    def __init__(self, order: Round) -> None:
        self._first_weights = weights.decode(order.first_weights)
        self._loaded: SavedContents | None = SavedContents()  # None after a load whose contents are unknown

    def note_load(self, contents: SavedContents | None) -> None:
        if contents is None:
            self._loaded = None
        elif self._loaded:
            self._loaded.shapes |= contents.shapes
            self._loaded.keys |= contents.keys

    def of_optimizer(self, optimizer: Any, current: Weights) -> Start:
        """Returns whether the script has resumed, judging by an optimizer that has not yet changed its weights."""
        if (first := self._first_weights.get(current.layout)) is None:
            return Start.UNKNOWN
        if weights.share_half(first, current.digests):
            return Start.FIRST_WEIGHTS
        if self._loaded is None or current.may_be_in(self._loaded) or _has_a_past(optimizer):
            return Start.RESUMED
        return Start.NOTHING_LOADED

    def of_contents(self, contents: SavedContents) -> Start:
        """Judges the start by what the script is about to write over its checkpoint, before it has an optimizer."""
        digests = {weights.digest_of(tensor) for tensor in contents.tensors}
        if any(weights.share_half(first, digests) for first in self._first_weights.values()):
            return Start.FIRST_WEIGHTS
        has_loaded = self._loaded is None or self._loaded.shapes & contents.shapes
        return Start.UNKNOWN if has_loaded or not contents.shapes else Start.NOTHING_LOADED


def _has_a_past(optimizer: Any) -> bool:
    """Whether the optimizer has state from earlier training.

    One step is not enough, since a dummy step may have initialized the state. Any state without a step count, such as
    SGD's momentum, is.
    """
    return any(float(state.get("step", 2)) > 1 for state in optimizer.state.values() if state)
