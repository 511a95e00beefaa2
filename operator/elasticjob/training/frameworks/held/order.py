"""Reads and restores what decides the order of a held job's batches, as of the start of an epoch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset

from elasticjob.training import callers
from elasticjob.training.frameworks.script_state import attributes, containers
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.model_state import generators
from elasticjob.training.model_state.replica import Tree

_INNER = ("base_dataloader", "batch_sampler", "sampler", "_sampler", "dataset", "generator", "synchronized_generator")


def is_set_at_the_start(loaders: list[Any]) -> bool:
    """Whether nothing that happens during an epoch can change which samples come next.

    The frameworks' samplers shuffle once. The script's own, or an iterable dataset, may draw as it goes, and the
    shorter of several loaders shuffles again when it starts over.
    """
    has_workers = any(getattr(loader, "num_workers", 0) for loader in loaders)
    return len(loaders) == 1 and all(
        has_workers or not isinstance(part, IterableDataset)
        if ".dataset" in path
        else callers.is_framework(type(part).__module__)
        for path, part in _parts(loaders)
    )


def read_order(loaders: Any) -> Tree:
    """Returns the RNG states and counters that decide the order of the loaders' batches, if they are started now."""
    own = {
        path: generators.Own(value).state_dict() if generators.Own.suits(value) else value
        for path, (holder, name) in _order_of(loaders).items()
        for value in [holder[name]]
    }
    return {"generators": generators.read_all(), "own": own}


def restore_order(loaders: Any, saved: Tree) -> None:
    """Restores the RNG states and counters that `read_order` has returned."""
    generators.write(saved["generators"])
    for path, (holder, name) in _order_of(loaders).items():
        if path in saved["own"] and generators.Own.suits(holder[name]):
            generators.Own(holder[name]).load_state_dict(saved["own"][path])
        elif path in saved["own"]:
            holder[name] = saved["own"][path]


def read_start(loaders: Any, script: ScriptState | None) -> Tree:
    """Returns what `read_order` does, and the script's attributes, which a dataset or a collator may depend on."""
    return read_order(loaders) | {"attributes": attributes.encode(script.attributes.changes() if script else {})}


@contextmanager
def repeating(loaders: Any, script: ScriptState, start: Tree | None) -> Iterator[None]:
    """Undoes the block's side effects, for a resumed job that repeats hooks or batches from before its checkpoint.

    The block begins from `start`, if given, which is what `read_start` returned before they first ran.
    """
    go_back, order = script.remember(), read_order(loaders)
    if start:
        script.attributes.restore_plain(attributes.decode(start["attributes"]))
        restore_order(loaders, start)
    yield
    go_back()
    restore_order(loaders, order)


def _order_of(loaders: Any) -> dict[str, tuple[dict[str, Any], str]]:
    """Finds the generators and the counters of loaders and of their samplers."""
    found = {}
    for path, owner in _parts(loaders):
        counts = not path.endswith(".dataset") or isinstance(owner, IterableDataset) or hasattr(owner, "_sampler")
        for name, value in vars(owner).items():
            if generators.Own.suits(value) or (counts and type(value) is int):
                found[f"{path}.{name}"] = vars(owner), name
    return found


def _parts(loaders: Any) -> Iterator[tuple[str, Any]]:
    """Yields the loaders, and the samplers and datasets inside them, each with its path."""
    seen, to_search = set[int](), list(containers.leaves(loaders))
    for path, part in to_search:  # the list grows during the loop
        if id(part) not in seen and hasattr(part, "__dict__"):
            seen.add(id(part))
            to_search += [(f"{path}.{name}", value) for name, value in vars(part).items() if name in _INNER]
            yield path, part
