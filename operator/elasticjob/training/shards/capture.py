"""Cuts a replica with attached parts into its two pieces."""

import hashlib
from typing import Any

from torch import Tensor

from elasticjob.training.model_state import pieces, sharding, trees
from elasticjob.training.model_state.pieces import COMMON, Builder, Piece, Version
from elasticjob.training.model_state.replica import Replica, Tree


def take(replica: Replica, offsets: sharding.Offsets, version: Version, number: int) -> tuple[Piece, Piece]:
    """Returns the common piece, which is a copy, and this rank's own piece, which has the live tensors."""
    tree, common, own = replica.export(), Builder(), Builder()
    partitioned = [name for name, found in replica.objects.items() if sharding.is_zero(found)]
    prefixes = {("objects", name, "state") for name in partitioned}

    def note(path: trees.Path, tensor: Tensor) -> Any:
        is_own = sharding.is_dtensor(tensor) or path[:3] in prefixes
        (own if is_own else common).add(path, offsets.of(tensor), sharding.local(tensor))
        return _tie(path, tensor)

    outline: Tree = pieces.outline_of(tree, note)
    states = {name: outline["objects"][name]["state"] for name in partitioned}
    for name in partitioned:
        outline["objects"][name]["state"] = {}
    return common.build(version, COMMON, outline).on_host(is_copy=True), own.build(version, number, states)


def digests(replica: Replica, offsets: sharding.Offsets) -> tuple[str, str]:
    """Returns two digests: of the modules' full shapes and dtypes, and of which shards this rank has."""
    modules = trees.tensors([module.state_dict() for module in replica.modules()])
    blocks = [(path, offsets.of(t), sharding.local(t).shape) for path, t in modules.items() if sharding.is_dtensor(t)]
    partitions = [optimizer.rank for optimizer in replica.optimizers() if sharding.is_zero(optimizer)]
    return _digest([(path, t.shape, t.dtype) for path, t in modules.items()]), _digest([blocks, partitions])


def _tie(path: trees.Path, tensor: Tensor) -> Any:
    """Returns a key that is equal for tied tensors. Empty shards all have one address, so they go by their paths."""
    return trees.identity(tensor) if sharding.local(tensor).numel() else path


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
