"""Takes a checksum of a dataset without reading a sample, for a stream or a dataset that reading may change.

A split or a shuffle while the script loads leaves its order in a list or an array, as of indices, files or rows.
"""

import os
from contextlib import suppress
from typing import Any

from torch.utils.data import Dataset, SubsetRandomSampler, WeightedRandomSampler

from elasticjob.training import callers
from elasticjob.training.frameworks import loader_parts
from elasticjob.training.frameworks.patches import is_a, package_of
from elasticjob.training.frameworks.script_state import containers, data_variables, objects
from elasticjob.training.model_state import digests

_COUNT = 5


def checksum(dataset: Any) -> int:
    """Returns a checksum of the length and of a few items of each list and array in the dataset and those it wraps."""
    found: dict[str, Any] = {}
    for variable in data_variables.find(dataset):
        value = variable.value
        with suppress(Exception):  # a sparse tensor, or a list in a process that has ended
            if package_of(type(variable.holder)) == "datasets":  # Hugging Face's
                is_order = variable.name == "_indices" and value is not None
                found[variable.path] = _summary(value.column(0).to_numpy()) if is_order else _seed_in(value)
            elif variable.is_the_scripts or isinstance(variable.holder, Dataset):
                found[variable.path] = _summary(value)
    return digests.of_data({path: summary for path, summary in found.items() if summary})


def of_samplers(loader: Any) -> int:
    """Returns the same for the lists that the loader's samplers have, such as indices or weights."""
    given = (SubsetRandomSampler, WeightedRandomSampler)  # any other of a framework's has only caches
    samplers = (part for path, part in loader_parts.parts(loader) if path.endswith("sampler"))
    kept = (sampler for sampler in samplers if isinstance(sampler, given) or callers.is_the_scripts(type(sampler)))
    return digests.of_data(
        [summary for sampler in kept for summary in map(_summary, vars(sampler).values()) if summary]
    )


def _seed_in(value: Any) -> Any:
    return objects.is_generator(value) and objects.state_of(value)


def _summary(value: Any) -> list[Any] | None:
    is_shared = is_a(value, "Array", "SynchronizedArray", "ListProxy", "ShareableList")
    if not ((isinstance(value, list | tuple | range) or containers.is_array(value) or is_shared) and len(value) > 1):
        return None
    items = (value[(len(value) - 1) * place // (_COUNT - 1)] for place in range(_COUNT))
    leaves = [leaf for item in items for _, leaf in containers.leaves(item, depth=2)]
    plain = [leaf for leaf in leaves if containers.is_number(leaf) or containers.is_array(leaf) or type(leaf) is bytes]
    texts = [os.fspath(leaf) for leaf in leaves if isinstance(leaf, str | os.PathLike)]
    return [len(value), plain, _names([text for text in texts if "/" in text]), [t for t in texts if "/" not in t]]


def _names(texts: list[str]) -> list[str]:
    """Returns paths and URLs without their common folder and their signatures, which may be new in each start."""
    paths = [text.partition("?")[0].split("/") for text in texts]
    while all(len(path) > 1 for path in paths) and len({path[0] for path in paths}) == 1:
        paths = [path[1:] for path in paths]
    return ["/".join(path) for path in paths]
