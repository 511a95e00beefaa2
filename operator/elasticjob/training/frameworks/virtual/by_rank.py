"""Reads a function's source to tell whether it has kept its rank. It serves for one that runs only in a worker."""

import functools
import inspect
import linecache
import re
from typing import Any

from elasticjob.training import callers

_RANK = re.compile(r"rank\b|process_index", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"\s*([\w.]+) *(?::[^=]*)?[-+*]?=([^#]*)")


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


def _with_assignments(text: str, earlier: list[str]) -> str:
    """Returns the text, and what those earlier lines have assigned to the variables that it leads to."""
    for line in reversed(earlier):
        if (assigned := _ASSIGNMENT.match(line)) and _uses(text, assigned[1]):
            text += f" {assigned[2]}"
    return text


def _uses(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w.]){re.escape(name)}(?![\w(.])", text))
