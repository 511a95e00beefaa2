"""Reads a script's source to tell whether a seed depends on its rank. A single process has no other to compare with."""

import functools
import inspect
import linecache
import re
from collections.abc import Iterable
from types import FrameType
from typing import Any

from elasticjob.training import callers

_RANK = re.compile(r"rank\b|process_index|device_specific\s*=\s*True", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"\s*([\w.]+) *(?::[^=]*)?[-+*]?=([^#]*)")
_MOST_LINES = 20  # of one call


def place_of_seed(frames: Iterable[FrameType]) -> str | None:
    """Returns where the script works the seed out from its rank, or None. The frames begin with the innermost."""
    own = (frame for frame in frames if not callers.is_framework(frame.f_globals.get("__name__") or ""))
    for depth, frame in enumerate(own):
        lines, code = linecache.getlines(frame.f_code.co_filename), frame.f_code
        call = _call_at(lines, frame.f_lineno - 1)
        if not depth and "seed" not in call.lower():  # a framework repeats a seed, or sets its own
            return None
        if _RANK.search(used := _with_assignments(call, lines[: frame.f_lineno - 1])):
            return callers.Call(frame, "").place
        if not any(_uses(used, name, with_attributes=True) for name in code.co_varnames[: code.co_argcount]):
            return None
    return None


def keeps_its_rank(function: Any) -> bool:
    """Whether that function of the script's uses a rank that it does not ask for when it is called."""
    if isinstance(function, functools.partial):
        return "rank" not in function.keywords and keeps_its_rank(function.func)
    if not (hasattr(function, "__code__") and callers.is_the_scripts(function)):
        return False
    try:
        source, first = inspect.getsourcelines(function)
    except OSError:
        return False
    text, earlier = "".join(source), linecache.getlines(function.__code__.co_filename)[: first - 1]
    return "get_rank(" not in text and bool(_RANK.search(_with_assignments(text, earlier)))


def _call_at(lines: list[str], first: int) -> str:
    text = ""
    for line in lines[first : first + _MOST_LINES]:
        text += line.partition("#")[0]
        if text.count("(") <= text.count(")"):
            break
    return text


def _with_assignments(text: str, earlier: list[str]) -> str:
    """Returns the text, and what those earlier lines have assigned to the variables that it leads to."""
    for line in reversed(earlier):
        if (assigned := _ASSIGNMENT.match(line)) and _uses(text, assigned[1]):
            text += f" {assigned[2]}"
    return text


def _uses(text: str, name: str, with_attributes: bool = False) -> bool:
    return bool(re.search(rf"(?<![\w.]){re.escape(name)}(?![\w({'' if with_attributes else '.'}])", text))
