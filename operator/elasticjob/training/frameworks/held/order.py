"""Reads and restores what decides the order of a held job's batches, as of the start of an epoch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset

from elasticjob.training import callers
from elasticjob.training.frameworks import loader_parts
from elasticjob.training.frameworks.script_state import attributes
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.model_state import generators
from elasticjob.training.model_state.replica import Tree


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
        for path, part in loader_parts.parts(loaders)
    )


def read_order(loaders: Any) -> Tree:
    """Returns the RNG states and counters that decide the order of the loaders' batches, if they are started now."""
    return {"generators": generators.read_all(), "own": loader_parts.read(loaders)}


def restore_order(loaders: Any, saved: Tree) -> None:
    """Restores the RNG states and counters that `read_order` has returned."""
    generators.write(saved["generators"])
    loader_parts.restore(loaders, saved["own"])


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
