"""Reads the script's variables at a call of a training, so that one trial of a search is not taken for another."""

import dataclasses
import math
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from elasticjob.training.frameworks.callers import is_installed
from elasticjob.training.frameworks.patches import package_of
from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.model_state import digests

_DEEPEST, _MOST_ELEMENTS, _MOST_ITEMS = 4, 1 << 20, 256
_OF_ONE_START = re.compile(
    r"(^|_)(t\d?|tic|now|start(ed)?|(run)?time|timestamp|elapsed|duration|seconds?|port|pid|host(name)?|rank"
    r"|resum\w*|checkpoint|ckpt|tmp|training)($|_)",
    re.IGNORECASE,
)
_DIGITS_OF_A_STAMP = 6  # as in a date or a random id


def digests_of(functions: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Returns a digest of each number, string and small array in the functions' variables, by a digest of its path.

    It leaves out what names a start rather than a training, such as the time. The digests are short, as a value may
    be a secret.
    """
    found = (item for name, variables in functions.items() for item in _inside(name, variables, _DEEPEST))
    return {digests.of(path): digests.of(value)[:6] for path, value in found}


def _values(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, str | PurePath | Enum):
        if sum(map(str.isdigit, str(value))) < _DIGITS_OF_A_STAMP:
            yield path, str(value)
    elif containers.is_number(value) or (containers.is_array(value) and math.prod(value.shape) <= _MOST_ELEMENTS):
        yield path, value
    elif not depth or isinstance(value, type):
        return
    elif isinstance(value, list | tuple):
        yield path, len(value)
        yield from _inside(path, dict(enumerate(containers.ends(value))), depth - 1)
    elif isinstance(value, dict):
        yield from _inside(path, value if len(value) <= _MOST_ITEMS else {}, depth - 1)
    elif package_of(type(value)) == "optuna" and type(value).__name__.endswith("Trial"):
        yield f"{path}.params", value.params
    elif (
        isinstance(value, Namespace | SimpleNamespace)
        or dataclasses.is_dataclass(value)
        or not is_installed(type(value).__module__)
    ):
        yield from _inside(path, getattr(value, "__dict__", {}), depth - 1)


def _inside(path: str, items: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in list(items.items()):
        if not (str(key).startswith("_") or _OF_ONE_START.search(str(key))):
            yield from _values(f"{path}.{key}", value, depth)
