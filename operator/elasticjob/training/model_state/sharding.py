"""Detects how a part of the state is sharded. Classes are matched by name, as importing them takes seconds."""

from typing import Any

from torch import Tensor, nn

from elasticjob.training.compat import functions

ZERO = "ZeroRedundancyOptimizer"
# Their shards don't say which block of the full tensor they are.
_UNSUPPORTED = {"ShardedTensor", "FullyShardedDataParallel", "DeepSpeedEngine"}
_SHARDED = {"DTensor", "FSDPModule", ZERO, *_UNSUPPORTED}


def is_optimizer(part: Any) -> bool:
    """Whether it is an optimizer or wraps one. A model may have a `param_groups` of its own, to build one from."""
    return hasattr(part, "param_groups") and not isinstance(part, nn.Module)


def kinds_of(part: Any) -> set[str]:
    """Returns the names of the sharding classes that a part uses, such as "DTensor"."""
    members = [part, *(p for group in (part.param_groups if is_optimizer(part) else ()) for p in group["params"])]
    if isinstance(part, nn.Module):
        members += [*part.modules(), *part.parameters()]
    found = {kind.__name__ for own in set(map(type, members)) for kind in own.__mro__} & _SHARDED
    if any(getattr(member, "_is_fsdp_managed_module", False) for member in members if isinstance(member, nn.Module)):
        found = found or {"FullyShardedDataParallel"}
    return found


def refuse(name: str, part: Any) -> None:
    """Raises if a part that is to outlive its round is sharded."""
    if kinds := kinds_of(part):
        raise TypeError(
            f"{name} is sharded ({min(kinds)}), and so belongs to one process group. Build it inside the function "
            "that @elasticjob.run decorates, and pass it to state.attach()."
        )


def refuse_unsupported(name: str, part: Any) -> None:
    """Raises if a part that is being attached can't be resharded."""
    if kinds := kinds_of(part) & _UNSUPPORTED:
        raise TypeError(f"{name} uses {min(kinds)}, which can't be resharded. Use fully_shard (FSDP2) instead.")
    if getattr(part, "_overlap_with_ddp", False):
        raise TypeError(f"{name} steps in the backward pass. Turn overlap_with_ddp off.")


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def is_zero(optimizer: Any) -> bool:
    return any(kind.__name__ == ZERO for kind in type(optimizer).__mro__)


def local(tensor: Tensor) -> Tensor:
    """Returns a DTensor's local shard, or a plain tensor unchanged."""
    return getattr(tensor, "_local_tensor", tensor)


class Offsets:
    """Finds the offsets of this rank's shards in their full tensors. It caches them, because torch is slow at it."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[int, ...]] = {}

    def of(self, tensor: Any) -> tuple[int, ...]:
        if not is_dtensor(tensor):
            return (0,) * int(tensor.dim())
        if (key := (tensor.shape, tensor.placements, tensor.device_mesh)) not in self._known:
            if any(placement.is_partial() for placement in tensor.placements):
                raise TypeError("The state has a DTensor with a Partial placement, which can't be resharded.")
            self._known[key] = functions.shard_offsets(tensor)
        return self._known[key]
