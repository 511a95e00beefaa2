"""Tells work between two steps, such as an evaluation, from a hang. It does no I/O, and reads no clock."""

import re
from typing import NamedTuple

from elasticjob.protocol.records import Place
from elasticjob.protocol.stacks import Stack, place_of

_EVIDENCE_SECONDS = 15  # how long a sign of work stays valid
_LONGEST_GUESS = 600  # how many seconds of a pause may count as work on the evidence of stacks alone
_LEAST_BYTES = 1 << 20  # more than a log would grow by
_MOST_REMEMBERED = 64
_MARGIN = 1.5  # over the longest earlier pause in the same place
_WORK = {
    "evaluating": re.compile(r"(^|_)(eval|evaluate|evaluation|validate|validation|predict|generate)(_|$)"),
    "saving": re.compile(r"(^|_)(save|checkpoint)(_|$)"),
}
_RECOMPUTES = ("/torch/utils/checkpoint.py", "/modeling_layers.py")  # these checkpoint activations, in every step


class Observation(NamedTuple):
    """One sample of a rank's stack and counters, taken while it is not stepping."""

    stack: Stack
    batches: int
    bytes_written: int


class Pauses:
    """Tracks one rank's pauses: the periods in which it takes no step."""

    def __init__(self) -> None:
        self._previous: Observation | None = None
        self._evidence = "", 0.0  # the latest sign of work, and how far into the pause it was seen
        self._seen: dict[str, float] = {}  # the places of this pause, and how far into it each was last seen
        self._ended: dict[str, float] = {}  # the same, of pauses that have ended by themselves

    def observe(self, new: Observation, paused_for: float) -> Place:
        """Returns what the rank is doing, by this observation and the earlier ones."""
        place, old, self._previous = place_of(new.stack), self._previous, new
        if place.doing == "frozen":
            return place
        if old and (sign := _sign_of_work(old, new, trusts_stacks=paused_for < _LONGEST_GUESS)):
            self._evidence = sign, paused_for
        work = self._evidence[0] if paused_for - self._evidence[1] < _EVIDENCE_SECONDS else ""
        if place.doing == "stuck":
            self._seen[place.where] = paused_for
            if paused_for < _LONGEST_GUESS:
                work = _named_work(new.stack) or work
            if paused_for < _MARGIN * self._ended.get(place.where, 0):
                work = work or "where it has paused for as long before"
        return Place(place.rank, "working", where=work) if work else place

    def end(self) -> None:
        """Ends the current pause, because the rank has stepped, and remembers how long it lasted at each location."""
        if self._previous:
            longest = {where: max(seconds, self._ended.get(where, 0)) for where, seconds in self._seen.items()}
            self._ended = dict([*(self._ended | longest).items()][-_MOST_REMEMBERED:])
            self._previous, self._evidence, self._seen = None, ("", 0.0), {}


def _sign_of_work(old: Observation, new: Observation, trusts_stacks: bool) -> str:
    if new.batches > old.batches:
        return "reading batches"
    if new.bytes_written - old.bytes_written > _LEAST_BYTES:
        return "writing files"
    calls = [[(frame.file, frame.function) for frame in seen.stack.frames] for seen in (old, new)]
    return "computing" if trusts_stacks and calls[0] != calls[1] else ""


def _named_work(stack: Stack) -> str:
    """Returns "evaluating" or "saving" if a function name on the stack suggests it, and else ""."""
    names = [frame.function for frame in stack.shown_frames if not frame.file.endswith(_RECOMPUTES)]
    return next((work for work, pattern in _WORK.items() if any(map(pattern.search, names))), "")
