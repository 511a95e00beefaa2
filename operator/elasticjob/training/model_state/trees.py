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
    """A new tree, with each leaf of that kind changed. Other leaves are shared with the old one."""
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
    """The leaves of that kind, by their paths."""
    found: dict[Path, Leaf] = {}
    replace(tree, kind, found.__setitem__)
    return found


def tensors(tree: Any) -> dict[Path, Tensor]:
    return leaves(tree, Tensor)


def devices(own: Iterable[Tensor]) -> dict[str, torch.device]:
    """The device of each type that these tensors use. The script may never have set the current GPU."""
    return {tensor.device.type: tensor.device for tensor in own}


def identity(tensor: Tensor) -> Hashable:
    """A key that is the same for tied weights, which a `state_dict` lists under each of their names."""
    if tensor.is_sparse:
        return id(tensor)
    tensor = local(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def copy_to_host(tree: Any) -> Any:
    """A copy that shares nothing with the original."""
    copies: dict[Hashable, Tensor] = {}

    def copy_once(_: Path, tensor: Tensor) -> Tensor:
        if identity(tensor) not in copies:
            copies[identity(tensor)] = tensor.detach().to("cpu", copy=True)
        return copies[identity(tensor)]

    tree = replace(tree, Tensor, copy_once)
    return copy.deepcopy(tree, {id(tensor): tensor for tensor in copies.values()})


def buckets(tensors: Iterable[Tensor], most_bytes: int) -> Iterator[list[Tensor]]:
    """The tensors in their order, in groups of that size at most. A larger one is alone."""
    bucket, size = list[Tensor](), 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > most_bytes:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
