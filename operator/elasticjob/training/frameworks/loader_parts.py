"""Finds the samplers and datasets inside loaders, and the generators and counters that decide their order."""

from collections.abc import Collection, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.model_state import generators

INNER = (
    *("base_dataloader", "batch_sampler", "batch_samplers", "sampler", "_sampler", "dataset"),
    *("generator", "synchronized_generator"),
)


def parts(loaders: Any, leaving_out: Collection[int] = ()) -> Iterator[tuple[str, Any]]:
    """Yields the loaders, and the samplers and datasets inside them, each with its path. `leaving_out` has ids."""
    seen, to_search = set(leaving_out), list(containers.leaves(loaders))
    for path, part in to_search:  # the list grows during the loop
        if id(part) not in seen and hasattr(part, "__dict__"):
            seen.add(id(part))
            for name, value in vars(part).items():
                if name in INNER:
                    inner = containers.leaves(value) if name == "batch_samplers" else [("", value)]
                    to_search += [(f"{path}.{name}{index}", found) for index, found in inner]
            yield path, part


def variables(loaders: Any) -> dict[str, tuple[dict[str, Any], str]]:
    """Returns the namespace and the name of each generator and counter of the loaders and their samplers, by path."""
    found = {}
    for path, owner in parts(loaders):
        counts = not path.endswith(".dataset") or isinstance(owner, IterableDataset) or hasattr(owner, "_sampler")
        for name, value in vars(owner).items():
            if generators.Own.suits(value) or (counts and type(value) is int):
                found[f"{path}.{name}"] = vars(owner), name
    return found


def read(loaders: Any) -> dict[str, Any]:
    """Returns the states of those generators, and those counters."""
    values = {path: holder[name] for path, (holder, name) in variables(loaders).items()}
    return {path: generators.Own(v).state_dict() if generators.Own.suits(v) else v for path, v in values.items()}


def restore(loaders: Any, saved: dict[str, Any]) -> None:
    """Restores what `read` has returned, or a part of it."""
    for path, (holder, name) in variables(loaders).items():
        if path in saved and generators.Own.suits(holder[name]):
            generators.Own(holder[name]).load_state_dict(saved[path])
        elif path in saved:
            holder[name] = saved[path]
