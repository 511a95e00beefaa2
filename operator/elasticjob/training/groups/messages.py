"""Small values between ranks, over gloo. PyTorch's collectives for objects need NumPy, which an image may lack."""

import json
from typing import Any

import torch
import torch.distributed as dist

_GATHERED_BYTES = 256


def gather(value: Any) -> list[Any]:
    """Every rank's short JSON value. It is also a barrier."""
    rows = bytearray(_GATHERED_BYTES * dist.get_world_size())
    own = bytearray(json.dumps(value).encode().ljust(_GATHERED_BYTES))
    dist.all_gather(list(_tensor(rows).split(_GATHERED_BYTES)), _tensor(own))
    return [json.loads(rows[start : start + _GATHERED_BYTES]) for start in range(0, len(rows), _GATHERED_BYTES)]


def broadcast(data: bytes, source: int) -> bytearray:
    """The source rank's bytes, on every rank."""
    size = torch.tensor([len(data)], device="cpu")
    dist.broadcast(size, source)
    buffer = bytearray(data) if dist.get_rank() == source else bytearray(int(size))
    dist.broadcast(_tensor(buffer), source)
    return buffer


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
