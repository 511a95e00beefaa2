"""Reads and compares the settings that must not change while a job trains.

A checkpoint brings its own rates and its own place in the data. So a job that resumed after an edit would ignore a new
rate, and with a new batch size it would repeat or skip samples.
"""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

from torch.utils.data import IterableDataset

from elasticjob.training.errors import CannotResume

Settings = dict[str, int | float | str]  # the integers are sizes, and the others are the optimizers' rates


def of_optimizers(optimizers: Iterable[Any]) -> Settings:
    """Returns the rates that the script has made its optimizers with. Loading a checkpoint does not change those."""
    found: Settings = {}
    for number, optimizer in enumerate(optimizers):
        for name, value in getattr(optimizer, "defaults", {}).items():
            if isinstance(value, float | tuple) or type(value) is int:
                found[_numbered(name, number)] = str(value) if isinstance(value, tuple) else float(value)
    return found


def of_data(dataset: Any, batch_size: Any, number: int = 0) -> Settings:
    """Returns the sizes of a dataset and of its batches, as far as they are known."""
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    sizes = {"the number of samples": is_indexed and len(dataset), "the batch size": batch_size}
    return {_numbered(name, number): size for name, size in sizes.items() if type(size) is int}


def require_same(current: Settings, saved: Mapping[str, Any], path: str, with_rates: bool) -> None:
    """Raises if a setting is not the one that the checkpoint at that path was trained with."""
    compared = [name for name, value in current.items() if with_rates or type(value) is int]
    if changed := [name for name in compared if name in saved and current[name] != saved[name]]:
        found = "; ".join(f"{name} is {current[name]}, but was {saved[name]}" for name in changed)
        raise CannotResume(
            f"The job can't resume from {path} with other settings: {found}. Take that back, or create a new job."
        )


def _numbered(name: str, number: int) -> str:
    return f"{name} ({number + 1})" if number else name
