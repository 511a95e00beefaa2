"""Takes fingerprints: samples of a tensor's values, at the same positions under any sharding, with no collective."""

import functools
import math
import random
import sys
import zlib
from typing import Any

from elasticjob.protocol.recording import EMPTY, Fingerprint

_VALUES, _FEWEST_VALUES = 1024, 16  # of all parameters together, and of each
_STRIDE = 2_654_435_761  # a prime, so that the values are not all in one column


def name_of(optimizer: Any) -> str:
    shapes = [tuple(parameter.shape) for parameter in _parameters(optimizer)]
    return f"{type(optimizer).__name__}-{zlib.crc32(repr(shapes).encode())}"


def layout_of(optimizer: Any) -> dict[str, int]:
    """Returns each sampled parameter's number of values, by a name that gives its place in `param_groups`."""
    names = {
        id(parameter): f"parameter {number} {list(parameter.shape)} of {type(optimizer).__name__}'s group {at}"
        for at, group in enumerate(optimizer.param_groups)
        for number, parameter in enumerate(group["params"])
    }
    return {names[id(parameter)]: count for parameter, count in _chosen(optimizer)}


def of_weights(optimizer: Any) -> Fingerprint:
    return [value for parameter, count in _chosen(optimizer) for value in of_tensor(parameter, count)]


def of_state(optimizer: Any) -> dict[str, Fingerprint]:
    """Returns a fingerprint of each kind of optimizer state, such as `exp_avg`. Missing state counts as zeros."""
    own = getattr(optimizer, "optim", optimizer)  # ZeRO keeps this rank's part there
    held, states = set(map(id, _parameters(own))), getattr(own, "state", {})

    def values(name: str, parameter: Any, count: int) -> Fingerprint:
        if id(parameter) not in held:
            return [None] * count
        found = states.get(parameter, {}).get(name)
        if hasattr(found, "numel") and found.numel() and not found.is_sparse:
            return of_tensor(found, count)
        return [float(found) if isinstance(found, int | float) else 0.0] * count

    names = {name for state in states.values() if isinstance(state, dict) for name in state} | {EMPTY}
    return {str(name): [v for chosen in _chosen(optimizer) for v in values(name, *chosen)] for name in names}


def of_tensor(tensor: Any, count: int) -> Fingerprint:
    """Returns `count` of the tensor's values, at fixed positions. Those in another rank's shard are None."""
    local, offsets = tensor, (0,) * tensor.dim()
    if type(tensor).__name__ == "DTensor":
        from elasticjob.training.model_state import sharding

        local, offsets = sharding.local(tensor), sharding.Offsets().of(tensor)
    places = _places(tuple(tensor.shape), tuple(local.shape), offsets, count)
    own = local.detach().reshape(-1)[[place for place in places if place is not None]]
    found = iter((own.abs() if own.is_complex() else own).float().tolist())
    return [None if place is None else next(found) for place in places]


def of_generators() -> list[int]:
    """Returns a hash of each global RNG state: torch's on the CPU and on the GPU, Python's and NumPy's."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    on_gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else ()
    _, words, place, *_ = numpy.get_state() if numpy else (None, (), 0)
    return [
        hash(tuple(state)) for state in (torch.get_rng_state().tolist(), on_gpu, random.getstate()[1], (*words, place))
    ]


def epsilon_of(optimizer: Any) -> float:
    """Returns the machine epsilon of the least precise weights. It is at least float32's, which fingerprints use."""
    torch = sys.modules["torch"]
    return max(float(torch.finfo(dtype).eps) for dtype in {torch.float32, *(p.dtype for p, _ in _chosen(optimizer))})


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _chosen(optimizer: Any) -> list[tuple[Any, int]]:
    """Returns each trainable parameter once, with the number of values to sample."""
    trained = dict.fromkeys(p for p in _parameters(optimizer) if p.requires_grad and p.numel())
    return [(p, min(p.numel(), max(_FEWEST_VALUES, _VALUES // len(trained)))) for p in trained]


@functools.cache
def _places(whole: tuple[int, ...], block: tuple[int, ...], offsets: tuple[int, ...], count: int) -> list[int | None]:
    """Maps the sampled positions in the whole tensor to flat indices in this rank's shard, or to None if outside it."""

    def in_block(place: int) -> int | None:
        found, stride = 0, 1
        for size, own_size, offset in reversed(list(zip(whole, block, offsets, strict=True))):
            place, at = divmod(place, size)
            if not 0 <= at - offset < own_size:
                return None
            found, stride = found + stride * (at - offset), stride * own_size
        return found

    return [in_block(number * _STRIDE % math.prod(whole)) for number in range(count)]
