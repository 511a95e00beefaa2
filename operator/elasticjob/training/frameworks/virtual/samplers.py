"""Makes a virtual rank's samplers from the script's, and finds out which of their values carry over between epochs."""

import copy
import random
import zlib
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from elasticjob.training import callers
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import loader_parts
from elasticjob.training.frameworks.patches import is_a, package_of, require
from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.frameworks.virtual import by_rank, rng, stream_copies
from elasticjob.training.model_state import digests, generators

_RANKS = ("rank", "global_rank", "process_index")
_WAY_OUT = "Use the framework's default sampler"


def unwrapped(loader: Any) -> Any:
    """Returns the DataLoader inside accelerate's, or else that loader itself."""
    is_accelerates = type(loader).__name__ == "DataLoaderShard" and package_of(type(loader)) == "accelerate"
    return loader.base_dataloader if is_accelerates else loader


def check_kind(loader: Any) -> None:
    """Raises `UnsupportedScript` unless a copy of that DataLoader can read for another rank."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise UnsupportedScript(f"The training data comes from a {type(loader).__name__}", "Use one plain DataLoader")
    if loader.num_workers and by_rank.keeps_its_rank(loader.worker_init_fn):
        raise UnsupportedScript("The DataLoader's worker_init_fn keeps its rank", "Ask for that with get_rank()")


def check(loader: Any, full_size: int) -> None:
    """Raises `UnsupportedScript` unless each rank's samplers can be made from this one's."""
    check_kind(inner := unwrapped(loader))
    parts = _samplers(loader) if inner.batch_sampler is not None else []
    for part in parts:
        if _is_shard(part):
            require(part, ["process_index", "num_processes"], "accelerate's BatchSamplerShard")
            if not (part.even_batches or part.drop_last):
                raise UnsupportedScript("With even_batches off, the ranks take unequal numbers of steps", "Turn it on")
    sizes = {id(part): size for part in parts if (size := size_of(part))}
    others = [part for part in parts if id(part) not in sizes and any(type(vars(part).get(n)) is int for n in _RANKS)]
    if not parts or others or set(sizes.values()) - {full_size} or not (sizes or full_size == 1):
        is_own = type(inner.batch_sampler) not in (BatchSampler, type(None))
        name = type(next(iter(others), inner.batch_sampler if is_own else inner.sampler)).__name__
        raise UnsupportedScript(
            f"The batches of the sampler {name} can't be worked out for {full_size} ranks", _WAY_OUT
        )


def seed_of(loader: Any) -> int:
    """Returns the seed of the framework's default sampler, or 0 for another."""
    return next((vars(part)[name] for part in _samplers(loader) if (name := _seed_name(part))), 0)


def copy_for(loader: Any, rank: int, seed: int) -> Any:
    """Returns a copy of the loader with that rank's samplers and generators. It shares the dataset."""
    data, samplers = _data(loader), _samplers(loader)
    copies = {id(part): object.__new__(type(part)) for part in (loader, unwrapped(loader), *samplers)}

    def copy_of(value: Any, is_the_scripts: bool) -> Any:
        if id(value) not in copies and generators.Own.suits(value):
            copies[id(value)] = _copy_of_generator(value)
        if id(value) in copies or id(value) in data:
            return copies.get(id(value), value)
        if type(value) in (list, tuple) and value and (id(value[0]) in copies or id(value[0]) in data):
            return type(value)(copy_of(item, is_the_scripts) for item in value)
        return copy.deepcopy(value, dict(data)) if is_the_scripts and _is_collection(value) else value

    for part in (loader, unwrapped(loader), *samplers):
        is_own = not callers.is_framework(type(part).__module__) and part in samplers  # it may shuffle a list in place
        vars(copies[id(part)]).update({name: copy_of(value, is_own) for name, value in vars(part).items()})
    for part in (copies[id(found)] for found in samplers):
        if size_of(part):
            setattr(part, "process_index" if _is_shard(part) else "rank", rank)
        if name := _seed_name(part):
            setattr(part, name, seed)
    return copies[id(loader)]


def resharded(loader: Any, place: tuple[int, int], sizes: Collection[int]) -> Any:
    """Returns a copy of an evaluation's loader for that rank and world size.

    A sampler that has been made for one of `sizes` is made anew. Raises if the copy still has another rank's samples.
    """
    new = object.__new__(type(loader))
    vars(new).update(vars(loader), _iterator=None)
    if isinstance(loader.dataset, IterableDataset):
        vars(new).update(dataset=stream_copies.for_rank(loader.dataset, *place))
    if size_of(old := loader.sampler) in sizes:
        DistributedSampler.__init__(
            sampler := copy.copy(old), old.dataset, *place[::-1], old.shuffle, old.seed, old.drop_last
        )
        vars(new).update(sampler=sampler, batch_sampler=copy.copy(loader.batch_sampler))
        if new.batch_sampler is not None:
            new.batch_sampler.sampler = sampler
    for part in (new.sampler, *_samplers(new), *[new.dataset] * isinstance(new.dataset, IterableDataset)):
        if size_of(part) != 1 and any(type(rank := getattr(part, n, None)) is int and rank != place[0] for n in _RANKS):
            raise UnsupportedScript(
                f"An evaluation's {type(part).__name__} keeps its rank", "Make it in the loader's hook"
            )
    return new


def skip_seed_of_persistent_workers(loader: Any) -> None:
    """Keeps a new loader from drawing its workers' seed. An undisturbed run has done that once and for all."""
    if loader.persistent_workers and loader.generator is None:
        loader.generator = torch.Generator()


def contents(loader: Any, of_a_copy: bool = False) -> dict[str, Any]:
    """Returns a summary of each of the samplers' values that no cursor holds, by its label.

    In the script's loader, a hook may change a list or an array. In a copy, a sampler of the script's own may also
    change a number that was no integer at first.
    """
    data, found = _data(loader), dict[str, Any]()
    for part in own_samplers(loader) if of_a_copy else _samplers(loader):
        for name, value in vars(part).items():
            if _is_collection(value) and id(value) not in data and name not in loader_parts.INNER:
                found[f"{type(part).__name__}.{name}"] = _checksum(value, data)
            elif of_a_copy and containers.is_number(value):
                found[f"{type(part).__name__}.{name}"] = "an integer" if type(value) is int else repr(value)
    return found


def require_contents(loader: Any, expected: dict[str, Any], of_a_copy: bool = False) -> None:
    """Raises if such a value has changed, since no other process would know. A new list counts as a cache."""
    for label, summary in sorted(contents(loader, of_a_copy).items()):
        if expected.get(label, None if isinstance(summary, str) else summary) != summary:
            raise changes(label)


def changes(label: str) -> UnsupportedScript:
    return UnsupportedScript(
        f"Training changes {label}", "Let the order depend only on the epoch and the sampler's own generator"
    )


def own_samplers(loader: Any) -> list[Any]:
    """Returns the loader's samplers that are not a framework's."""
    return [part for part in _samplers(loader) if not callers.is_framework(type(part).__module__)]


def read(value: Any) -> Any:
    """Returns a counter's or a generator's state as a plain value."""
    if isinstance(value, torch.Generator):
        return rng.as_text(value.get_state())
    return generators.Own(value).state_dict() if generators.Own.suits(value) else value


def as_order(values: dict[str, Any]) -> dict[str, Any]:
    """Converts values from `read` to what `loader_parts.restore` takes."""
    return {path: {"state": rng.as_row(value)} if isinstance(value, str) else value for path, value in values.items()}


def _samplers(loader: Any) -> list[Any]:
    """Returns the batch sampler and the samplers inside it. Lightning keeps one of those in a stand-in dataset."""
    parts = loader_parts.parts(unwrapped(loader).batch_sampler, leaving_out=_data(loader))
    samplers = (
        part for path, part in parts if ".dataset" not in path or "_sampler" in vars(part) or "._sampler" in path
    )
    return [part for part in samplers if not generators.Own.suits(part)]


def _data(loader: Any) -> dict[int, Any]:
    """Returns the dataset and those inside it, by their ids."""
    found, to_search = dict[int, Any](), [unwrapped(loader).dataset]
    for dataset in to_search:  # which grows meanwhile
        if id(dataset) not in found:
            found[id(dataset)], own = dataset, getattr(dataset, "__dict__", {})
            to_search += [own["dataset"]] if "dataset" in own else []
            to_search += own["datasets"] if isinstance(own.get("datasets"), list | tuple) else []
    return found


def _is_shard(part: Any) -> bool:
    return is_a(part, "BatchSamplerShard")


def size_of(part: Any) -> int:
    """Returns how many ranks a framework's sampler deals its indices out to, or 0 for any other sampler.

    A subclass with a constructor of its own may have worked out more from its rank.
    """
    if _is_shard(part):
        return int(part.num_processes)
    is_plain = isinstance(part, DistributedSampler) and callers.is_framework(type(part).__init__.__module__)
    return int(part.num_replicas) if is_plain else 0


def _seed_name(part: Any) -> str | None:
    return {"SeedableRandomSampler": "initial_seed", "DistributedSampler": "seed"}.get(type(part).__name__)


def _is_collection(value: Any) -> bool:
    return isinstance(value, (*containers.KINDS, Tensor)) or containers.is_array(value)


def _checksum(value: Any, data: dict[int, Any]) -> int:
    if isinstance(value, Tensor):
        return digests.checksum([value])
    if containers.is_array(value):
        return zlib.crc32(value.tobytes())
    items = list(value.values() if isinstance(value, dict) else value)
    if items and _is_collection(items[0]) and id(items[0]) not in data:
        items = [_checksum(item, data) if _is_collection(item) else item for item in items]
    return zlib.crc32(repr([item for item in items if isinstance(item, str) or containers.is_number(item)]).encode())


def _copy_of_generator(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).set_state(generator.get_state())
    return copy.copy(generator) if isinstance(generator, random.Random) else copy.deepcopy(generator)
