"""Finds from the ranks' stack traces where a job hangs. The agent, the operator and the kubectl plugin share it."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from elasticjob.protocol.records import Place

_MAX_WHERE = 400
_NOT_THE_USERS = re.compile(r"/lib(64)?/python3[^/]*/|/(site|dist)-packages/|/lib/(elasticjob/|sitecustomize)|^<")
_OURS = re.compile(r"/elasticjob/agent/|/torch/_(compile|dynamo/eval_frame)\.py")  # wrappers around torch's functions
_WAITS = re.compile(r"/torch/(distributed|autograd|cuda|nn/parallel)/|/elasticjob/training/groups/")


class Frame(NamedTuple):
    """One call in a stack."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"

    @property
    def is_the_users(self) -> bool:
        return not _NOT_THE_USERS.search(self.file)


class Stack(NamedTuple):
    """The stack trace of one process's training thread."""

    rank: int
    pid: int
    frames: tuple[Frame, ...] = ()  # innermost first
    collectives: int = 0
    is_frozen: bool = False
    loaders: "tuple[Stack, ...]" = ()  # its DataLoaders' processes

    @property
    def shown_frames(self) -> tuple[Frame, ...]:
        """The frames without those of the agent's and torch.compile's wrappers."""
        return tuple(frame for frame in self.frames if not _OURS.search(frame.file))


def to_json(stacks: Sequence[Stack]) -> str:
    return json.dumps(stacks)


def from_json(text: bytes) -> list[Stack]:
    def stack(rank: int, pid: int, frames: Any, collectives: int, is_frozen: bool, loaders: Any, *_: Any) -> Stack:
        typed = tuple(Frame(str(file), int(line), str(function)) for file, line, function in frames)
        return Stack(int(rank), int(pid), typed, int(collectives), bool(is_frozen), tuple(stack(*s) for s in loaders))

    return [stack(*fields) for fields in json.loads(text)]


def place_of(stack: Stack) -> Place:
    """Classifies a rank as frozen, waiting or stuck, and says where. One stack can't show that it is working."""
    frames = stack.shown_frames
    if stack.is_frozen or not frames:
        return Place(stack.rank, "frozen")
    where = _where(frames)
    if any(frame.file.endswith("/torch/utils/data/dataloader.py") for frame in frames):
        for loader in stack.loaders:
            if loader.is_frozen:
                where += f", waiting for its DataLoader's process {loader.pid}, which is frozen"
                break
            if any(frame.function == "fetch" for frame in loader.frames):
                where = f"{_where(loader.shown_frames)}, in a DataLoader's process"
                break
    doing: Any = "waiting" if _WAITS.search(frames[0].file) else "stuck"
    return Place(stack.rank, doing, stack.collectives, where[:_MAX_WHERE])


def odd_ones(places: Sequence[Place]) -> list[Place]:
    """Returns the ranks that hold the others up, or an empty list if none stands out.

    A rank that waits in a collective is a victim, unless it is behind the others in its count of them. On a GPU a
    victim can wait anywhere, because the CPU runs ahead, so there it is the count that tells.
    """
    if frozen := [place for place in places if place.doing == "frozen"]:
        return frozen
    elsewhere = [place for place in places if place.doing != "waiting"]
    candidates = elsewhere or list(places)
    fewest = min((place.collectives for place in candidates), default=0)
    candidates = [place for place in candidates if place.collectives == fewest]
    if len(candidates) < len(places):
        return candidates
    for usual, count in Counter(place.where for place in places).most_common(1):
        if 2 * count > len(places):
            return [place for place in places if place.where != usual]
    return []


def _where(frames: Sequence[Frame]) -> str:
    """Describes the innermost line of the user's code, and the function that this line has called into."""
    own = next((frame for frame in frames if frame.is_the_users), frames[0])
    inner = frames[0]
    return str(own) if own is inner else f"{own} (inside {inner.function}, {'/'.join(inner.file.split('/')[-2:])})"
