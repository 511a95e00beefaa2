"""Classifies the error that ended a worker, and shortens its traceback to fit in a record.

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
CANNOT_RESUME = "cannot_resume"
SETTINGS_CHANGED = "settings_changed"
NO_PROCESS_GROUP = "no_process_group"
NOT_FINITE = "not_finite"
DRIFTED = "drifted"  # some ranks' weights differ from the others'
UNSUPPORTED = "unsupported"  # the script would not give the same run at another size
FRAMEWORK_FOUND = "framework_found"  # the script has to restart, and be shown the full world size
NEEDS_FULL_SIZE = "needs_full_size"  # the script has to load once on all of the job's nodes
RANK_ZERO_MOVED = "rank_zero_moved"  # the script has to go on in a process that started as rank 0

# The causes, by the name of the exception's class.
NAMED = {
    "StateLost": STATE_LOST,
    "StateDiffers": STATE_DIFFERS,
    "DidNotResume": DID_NOT_RESUME,
    "CannotResume": CANNOT_RESUME,
    "SettingsChanged": SETTINGS_CHANGED,
    "NoProcessGroup": NO_PROCESS_GROUP,
    "NotFinite": NOT_FINITE,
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
    """Whether a collective raised this error. gloo has no class for a broken connection, so the text is checked too."""
    return "DistError" in _class_names(error) or (type(error) is RuntimeError and bool(_BACKEND.search(str(error))))


def cause_of(error: BaseException) -> str:
    """Classifies an exception that ended a worker. One that was raised `from` a broken connection is also `PEER`."""
    for kind in type(error).__mro__:
        if kind.__name__ in NAMED:
            return NAMED[kind.__name__]
    for candidate in filter(None, (error, error.__cause__)):
        if is_communication_error(candidate) and BROKEN_CONNECTION.search(repr(candidate)):
            return PEER
    return OWN


def traceback_of(error: BaseException) -> str:
    """Returns the end of the error's traceback. Its type and last frames are kept, however long its message is."""
    return shorten(traceback.format_exception(error))


def shorten(pieces: Sequence[str]) -> str:
    """Joins as many of the last pieces as fit in a record. A long piece loses its middle."""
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
    """Returns the names of the error's class and its bases, as this package can't import torch or the library."""
    return {kind.__name__ for kind in type(error).__mro__}
