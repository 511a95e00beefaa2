"""Nested dictionaries, lists and tuples with tensors among their leaves, as `state_dict` returns them."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from elasticjob.training.model_state.sharding import local

Path = tuple[Hashable, ...]
Leaf = TypeVar("Leaf")


def replace(tree: Any, kind: type[Leaf], change: Callable[[Path, Leaf], Any], path: Path = ()) -> Any:
    """Returns a new tree with `change` applied to each leaf of that type. Other leaves are shared."""
    if isinstance(tree, kind):
        return change(path, tree)
    if isinstance(tree, dict):
        new = copy.copy(tree)  # keeps its class, and the versions that modules attach to it
        for key, item in tree.items():
            new[key] = replace(item, kind, change, (*path, key))
        return new
    if type(tree) in (list, tuple):
        return type(tree)(replace(item, kind, change, (*path, index)) for index, item in enumerate(tree))
    return tree


def leaves(tree: Any, kind: type[Leaf]) -> dict[Path, Leaf]:
    """Returns the leaves of that type, by path."""
    return dict(_leaves(tree, kind, ()))


def _leaves(tree: Any, kind: type[Leaf], path: Path) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(tree, kind):
        yield path, tree
    elif isinstance(tree, dict) or type(tree) in (list, tuple):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(item, (kind, dict, list, tuple)):
                yield from _leaves(item, kind, (*path, key))


def tensors(tree: Any) -> dict[Path, Tensor]:
    return leaves(tree, Tensor)


def devices(own: Iterable[Tensor]) -> dict[str, torch.device]:
    """Returns the device that these tensors use, by device type. The script may never have set the current GPU."""
    return {tensor.device.type: tensor.device for tensor in own}


def identity(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for tied weights, which a `state_dict` lists under each of their names."""
    if tensor.is_sparse:
        return id(tensor)
    tensor = local(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def copy_to_host(tree: Any) -> Any:
    """Returns a deep copy of the tree with its tensors on the CPU. Tied tensors stay tied."""
    copies: dict[Hashable, Tensor] = {}

    def copy_once(_: Path, tensor: Tensor) -> Tensor:
        if identity(tensor) not in copies:
            copies[identity(tensor)] = tensor.detach().to("cpu", copy=True)
        return copies[identity(tensor)]

    tree = replace(tree, Tensor, copy_once)
    return copy.deepcopy(tree, {id(tensor): tensor for tensor in copies.values()})


def buckets(tensors: Iterable[Tensor], most_bytes: int) -> Iterator[list[Tensor]]:
    """Yields the tensors in order, in buckets of at most `most_bytes`. A larger tensor gets its own."""
    bucket, size = list[Tensor](), 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > most_bytes:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
