"""What kind of error ended a worker, and its traceback at a size that a record can hold.

The kind is decided where the exception is still an object. In its text, a script's own "Connection reset by peer"
can't be told from a collective's.
"""

import json
import re
import traceback
from collections.abc import Sequence

OWN = "own"  # the process failed by itself
PEER = "peer"  # its connection to another rank broke, so the cause is probably there
STATE_LOST = "state_lost"
STATE_DIFFERS = "state_differs"
DID_NOT_RESUME = "did_not_resume"
NO_PROCESS_GROUP = "no_process_group"
UNSUPPORTED = "unsupported"  # the script can't be resized exactly
FRAMEWORK_FOUND = "framework_found"  # it has to load again, and be shown the full size
NEEDS_FULL_SIZE = "needs_full_size"  # it has to load once on all its nodes
RANK_ZERO_MOVED = "rank_zero_moved"  # its end has to run on a process that loaded as rank 0

# By the names of the exceptions' classes.
NAMED = {
    "StateLost": STATE_LOST,
    "StateDiffers": STATE_DIFFERS,
    "DidNotResume": DID_NOT_RESUME,
    "NoProcessGroup": NO_PROCESS_GROUP,
    "UnsupportedScript": UNSUPPORTED,
    "FrameworkFound": FRAMEWORK_FOUND,
    "NeedsFullSize": NEEDS_FULL_SIZE,
    "RankZeroMoved": RANK_ZERO_MOVED,
}

BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|ncclRemoteError|DistNetworkError|connectFullMesh failed"
)
_BACKEND = re.compile(r"gloo|nccl|pair closure", re.IGNORECASE)
_MAX_BYTES = 2000  # as JSON, in which one emoji takes twelve
_MAX_PIECE_BYTES = 800


def is_communication_error(error: BaseException) -> bool:
    """Whether a collective raised this. gloo has no class for a broken connection, so its text has to tell."""
    return "DistError" in _class_names(error) or (type(error) is RuntimeError and bool(_BACKEND.search(str(error))))


def cause_of(error: BaseException) -> str:
    """The kind of an exception that has ended a worker. One that a script raised `from` a peer's loss is that too."""
    for name in _class_names(error) & NAMED.keys():
        return NAMED[name]
    for candidate in filter(None, (error, error.__cause__)):
        if is_communication_error(candidate) and BROKEN_CONNECTION.search(repr(candidate)):
            return PEER
    return OWN


def traceback_of(error: BaseException) -> str:
    """The end of its traceback. However long its message is, its type and its last frames stay."""
    return shorten(traceback.format_exception(error))


def shorten(pieces: Sequence[str]) -> str:
    """As many of the last pieces as a record can hold. A long piece loses its middle."""
    text = ""
    for piece in reversed(pieces):
        longer = _without_middle(piece) + text
        if _size(longer) > _MAX_BYTES:
            break
        text = longer
    return text


def _without_middle(piece: str) -> str:
    short, each_end = piece, _MAX_PIECE_BYTES // 2
    while _size(short[:_MAX_BYTES]) > _MAX_PIECE_BYTES:
        each_end = each_end * 3 // 4
        short = f"{piece[:each_end]} ... {piece[-each_end:]}"
    return short


def _size(text: str) -> int:
    return len(json.dumps(text))


def _class_names(error: BaseException) -> set[str]:
    """By name, because this package imports neither torch nor the library."""
    return {kind.__name__ for kind in type(error).__mro__}
