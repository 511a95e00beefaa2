"""Tells a dataset's data from its caches, and decides what must be restored together.

A cache need not be saved. But a number that says what is in it, or how far it has been read, is wrong without it.
"""

import random
import re
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

from elasticjob.training.frameworks.script_state import containers

_FILE_DESCRIPTOR = re.compile(r"(^|_)(fd|fileno|descriptor)$")
_SET_BY_THE_LOOP = "epoch"  # a number with this in its name has nothing to do with a cache


class Caches:
    """Compares one dataset's or collator's variables with what they were when it was made."""

    def __init__(self, space: Mapping[str, Any]) -> None:
        self._first = dict(space)
        self.empty = {name for name, value in space.items() if isinstance(value, list | deque) and not value}
        self.data = {name for name, value in space.items() if _holds_data(value)}  # the names of what is no cache

    def is_described_by(self, name: str, space: Mapping[str, Any]) -> bool:
        """Whether that number only stands for something that this process has loaded, and so must not be restored.

        That is a file descriptor, or a shard's number: one that began as None or below zero, beside a changed object.
        """
        began = self._first.get(name, 0)
        is_unset = _SET_BY_THE_LOOP not in name and (began is None or (type(began) is int and began < 0))
        return bool(_FILE_DESCRIPTOR.search(name)) or (
            is_unset and any(map(_is_loaded, self._replaced(space).values()))
        )

    def needed_by(self, numbers: Collection[str], space: Mapping[str, Any]) -> list[str]:
        """Returns the caches that those changed numbers may point into. A dictionary that only grows needs none."""
        if all(_SET_BY_THE_LOOP in name for name in numbers):
            return []
        filled = self._replaced(space) | {name: space[name] for name in self.empty if space.get(name)}
        return [
            name for name, value in filled.items() if isinstance(value, containers.KINDS) or containers.is_array(value)
        ]

    def _replaced(self, space: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in space.items() if value is not self._first.get(name)}


def _is_loaded(value: Any) -> bool:
    is_generator = type(value) is random.Random or type(value).__name__ in ("Generator", "RandomState")
    return not (containers.is_number(value) or is_generator)


def _holds_data(value: Any) -> bool:
    """Whether the value looks like data rather than a cache, which starts empty or filled with None."""
    if isinstance(value, containers.KINDS):
        return bool(value) and all(item is not None for item in containers.ends(value))
    return containers.is_array(value)
