"""Sharded state is refused: when a node is lost, no other holds its part."""

from typing import Any

from torch import nn

# By name, because importing them takes seconds.
_SHARDED = {"DTensor", "ShardedTensor", "FullyShardedDataParallel", "FSDPModule", "ZeroRedundancyOptimizer"}


def kind_of(part: Any) -> str | None:
    """How that part of the state is sharded, if it is."""
    pieces = [part, *(parameter for group in getattr(part, "param_groups", ()) for parameter in group["params"])]
    if isinstance(part, nn.Module):
        pieces += [*part.modules(), *part.parameters()]
    found = {kind.__name__ for own in set(map(type, pieces)) for kind in own.__mro__} & _SHARDED
    if any(getattr(piece, "_is_fsdp_managed_module", False) for piece in pieces if isinstance(piece, nn.Module)):
        found = found or {"FullyShardedDataParallel"}
    return min(found, default=None)


def refuse(name: str, part: Any) -> None:
    """Raises if that part of the state is sharded."""
    if kind := kind_of(part):
        raise TypeError(
            f"{name} is sharded ({kind}), and elasticjob.State needs a whole copy on every rank. Leave the "
            "library out: the job then restarts at each change, and can resume with torch.distributed.checkpoint."
        )
