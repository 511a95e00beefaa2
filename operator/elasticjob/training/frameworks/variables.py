"""Reads a script's hyperparameters from its variables, so that one trial of a search is not taken for another."""

import dataclasses
import itertools
import math
import re
import secrets
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from elasticjob.training.callers import is_installed
from elasticjob.training.frameworks.patches import package_of
from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.model_state import digests
from elasticjob.training.settings.stamps import is_stamp

_DEEPEST, _MOST_VALUES, _MOST_ELEMENTS = 4, 1000, 1 << 20  # for each variable
_WITH_HYPERPARAMETERS = ("args", "model", "config", "_hparams")  # of a framework's trainer or model
_WRAPPED = ("_content", "_val", "_items", "_fields")  # the values of OmegaConf's, wandb's and ml_collections' configs
# These name one start or one rank and not its training, or are set by a save.
_IGNORED = re.compile(
    r"_.*|training|since|tic|t\d|now|start|started|elapsed|port|pid|host(name)?|((local|global|node)_)?rank"
    r"|(.*_)?(time|timestamp|id|uuid|dir|workers)|(run|exp|experiment|resume|log|logging|save|eval|report)(_.*)?"
    r"|(last_|latest_)?(ckpt|checkpoint)(_path)?|architectures|transformers_version|(torch_)?dtype"
    r"|state|control|device|(local_)?process_index|is_(.*_)?(zero|main|master)(_.*)?",
    re.IGNORECASE,
)


def digests_of(variables: Mapping[str, Any]) -> dict[str, str]:
    """Returns a digest of each number, string and array in those variables, by its path.

    It leaves out what may differ between two starts of one training. The digests are short, as a value may be a secret.
    """
    found = {}
    for name, variable in variables.items():
        with suppress(Exception):  # a script's object may raise at any touch
            for path, value in itertools.islice(_inside("", {name: variable}, _DEEPEST), _MOST_VALUES):
                found[path[1:]] = f"{digests.of_data(value) % (1 << 24):x}"
    return found


def _values(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    kind = type(value)  # `isinstance` would resolve a lazy proxy
    if issubclass(kind, int | float | str | PurePath | Enum):
        if not is_stamp(value):
            yield path, str(value)
    elif kind is Tensor or kind.__module__ == "numpy":
        if math.prod(getattr(value, "shape", [math.inf])) <= _MOST_ELEMENTS:
            yield path, value
    elif not depth or issubclass(kind, type):
        return
    elif issubclass(kind, list | tuple):
        yield path, len(value)
        yield from _inside(path, dict(enumerate(containers.ends(value))), depth - 1)
    elif issubclass(kind, dict):
        yield from _inside(path, value, depth - 1)
    elif package_of(kind) == "optuna" and kind.__name__.endswith("Trial"):
        yield f"{path}.params", value.params or secrets.token_hex()  # a trial with none yet will draw them in training
    else:
        yield from _attributes(path, value, depth)


def _attributes(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    kind, space = type(value), {}
    with suppress(AttributeError):
        space = object.__getattribute__(value, "__dict__")
    for name in space.keys() & _WRAPPED:
        yield from _values(path, space[name], depth)
    is_record = issubclass(kind, Namespace | SimpleNamespace) or dataclasses.is_dataclass(kind)
    is_read = is_record or kind.__name__.endswith("Config") or not is_installed(kind.__module__)
    chosen = {name.lstrip("_"): space[name] for name in _WITH_HYPERPARAMETERS if name in space}
    yield from _inside(path, chosen | (dict(space) if is_read else {}), depth - 1)


def _inside(path: str, items: Mapping[Any, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in items.items():
        if not _IGNORED.fullmatch(str(key)):
            yield from _values(f"{path}.{key}", value, depth)
