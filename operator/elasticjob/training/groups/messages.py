"""Small values between ranks, over gloo. PyTorch's collectives for objects need NumPy, which an image may lack."""

import json
from typing import Any

import torch
import torch.distributed as dist

_USUAL_BYTES = 256
_MOST_BYTES = 1 << 16  # each rank holds this for every other


def gather(value: Any) -> list[Any]:
    """Every rank's JSON value. It is also a barrier.

    It takes one collective if all values are short. A rank with a longer one first sends only its length.
    """
    own = json.dumps(value).encode()
    if len(own) > _MOST_BYTES:
        raise ValueError(f"A message between ranks has {len(own)} bytes, and may have {_MOST_BYTES}.")
    rows = _gather_bytes(own if len(own) <= _USUAL_BYTES else b"#%d" % len(own), _USUAL_BYTES)
    if lengths := [int(row[1:]) for row in rows if row.startswith(b"#")]:
        rows = _gather_bytes(own, max(lengths))
    return [json.loads(row) for row in rows]


def broadcast(data: bytes, source: int) -> bytearray:
    """The source rank's bytes, on every rank."""
    size = torch.tensor([len(data)], device="cpu")
    dist.broadcast(size, source)
    buffer = bytearray(data) if dist.get_rank() == source else bytearray(int(size))
    dist.broadcast(_tensor(buffer), source)
    return buffer


def _gather_bytes(own: bytes, width: int) -> list[bytearray]:
    rows = bytearray(width * dist.get_world_size())
    dist.all_gather(list(_tensor(rows).split(width)), _tensor(bytearray(own.ljust(width))))
    return [rows[start : start + width] for start in range(0, len(rows), width)]


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
