"""Recognizes the values that differ in each start of a script, and so define no run."""

import re
import time
from typing import Any

_YEAR = 365 * 24 * 3600
_STAMP = re.compile(r"20\d\d\D?\d\d\D?\d\d|\d\d[:_-]\d\d[:_-]\d\d|(?<![.\d])[0-9a-f]{8}")  # a date, a time or an id


def is_stamp(value: Any) -> bool:
    """Whether a number or a string looks like a time or a random id."""
    if isinstance(value, int | float):
        return abs(value - time.time()) < _YEAR
    return bool(_STAMP.search(str(value)))
