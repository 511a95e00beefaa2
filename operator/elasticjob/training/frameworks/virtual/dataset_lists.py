"""Takes a checksum of a dataset without reading a sample, for a stream or a dataset that reading may change.

A split or a shuffle while the script loads leaves its order in a list or an array, as of indices, files or rows.
"""

import os
from contextlib import suppress
from typing import Any

from torch.utils.data import Dataset

from elasticjob.training.frameworks.patches import is_a
from elasticjob.training.frameworks.script_state import containers, data_variables
from elasticjob.training.model_state import digests

_COUNT = 5


def checksum(dataset: Any) -> int:
    """Returns a checksum of the length and of a few items of each list and array in the dataset and those it wraps."""
    found = {}
    for variable in data_variables.find(dataset):
        if variable.is_the_scripts or isinstance(variable.holder, Dataset):
            with suppress(Exception):  # a sparse tensor, or a list in a process that has ended
                found[variable.path] = _summary(variable.value)
    return digests.of_data({path: summary for path, summary in found.items() if summary})


def _summary(value: Any) -> list[Any] | None:
    is_shared = is_a(value, "Array", "SynchronizedArray", "ListProxy", "ShareableList")
    if not ((isinstance(value, list | tuple) or containers.is_array(value) or is_shared) and len(value) > 1):
        return None
    items = [value[(len(value) - 1) * place // (_COUNT - 1)] for place in range(_COUNT)]
    return [len(value), *(_plain(leaf) for item in items for _, leaf in containers.leaves(item, depth=2))]


def _plain(value: Any) -> Any:
    """Returns a path's last part, since each start may copy its files to another folder, and None for an object."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).rpartition("/")[2]
    return value if containers.is_number(value) or containers.is_array(value) or isinstance(value, bytes) else None
