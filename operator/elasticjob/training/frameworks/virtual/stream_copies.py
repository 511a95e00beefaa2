"""Gives a virtual rank its own copy of an iterable dataset, which may keep its place in its attributes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from elasticjob.training.frameworks.patches import package_of
from elasticjob.training.frameworks.script_state import containers


def is_hugging_faces(dataset: Any) -> bool:
    return package_of(type(dataset)) == "datasets" and hasattr(dataset, "_ex_iterable")


def for_rank(value: Any, rank: int, size: int) -> Any:
    """Returns a copy of a dataset, of its containers and of the streams inside it.

    One that `split_dataset_by_node` has split for that size gets that rank's share.
    """
    if is_hugging_faces(value):
        new = value.shard(1, 0)  # its own copies share their place
        new.set_epoch(value.epoch)
        new._starting_state_dict = value._starting_state_dict
        if new._distributed and new._distributed.world_size == size:
            new._distributed = dataclasses.replace(new._distributed, rank=rank)
        return new
    if isinstance(value, IterableDataset):
        new = object.__new__(type(value))
        vars(new).update({name: for_rank(inner, rank, size) for name, inner in vars(value).items()})
        return new
    if _has_streams(value):
        return type(value)(for_rank(inner, rank, size) for inner in value)
    return containers.duplicate(value)


def changes(original: Any, copy: Any, with_empty_ones: bool) -> Iterator[str]:
    """Yields the labels of the containers that reading has changed in the copy. The next epoch's would lack that."""
    if _has_streams(original):
        for pair in zip(original, copy, strict=False):
            yield from changes(*pair, with_empty_ones)
    elif isinstance(original, IterableDataset) and not is_hugging_faces(original):
        for name, value in vars(original).items():
            own = vars(copy).get(name)
            if not isinstance(value, containers.KINDS) or _has_streams(value):
                yield from changes(value, own, with_empty_ones)
            elif (value or with_empty_ones) and not containers.are_same(own, value):
                yield f"{type(original).__name__}.{name}"


def _has_streams(value: Any) -> bool:
    return type(value) in (list, tuple) and bool(value) and isinstance(value[0], IterableDataset)
