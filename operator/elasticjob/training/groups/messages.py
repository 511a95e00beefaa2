"""Sends small values between ranks over gloo. PyTorch's object collectives need NumPy, which an image may lack.

Bytes are returned only if the job's key has authenticated them, so a caller may unpickle them. That also holds in a
group that stock torchrun has formed, which anybody could have joined.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from elasticjob.protocol import authentication
from elasticjob.protocol.authentication import TAG_BYTES
from elasticjob.training.compat.process_groups import gloo
from elasticjob.training.groups import threads

_USUAL_BYTES = 256
_MOST_BYTES = 1 << 16  # each rank holds this for every other
_LENGTH_BYTES = 4
_TAG = 0x656A6F62  # of the point-to-point messages, so that none is taken for the script's own
_PAIR_TAG = _TAG + 1
_LOWEST = -(1 << 62)


def gather(value: Any) -> list[Any]:
    """Returns every rank's JSON value. It is also a barrier."""
    own = json.dumps(value).encode()
    if len(own) > _MOST_BYTES:
        raise ValueError(f"A message between ranks has {len(own)} bytes, and may have {_MOST_BYTES}.")
    return [json.loads(row) for row in gather_bytes(own)]


def gather_bytes(own: bytes, usual: int = _USUAL_BYTES) -> list[bytearray]:
    """Returns every rank's bytes.

    It takes one collective if no rank has more than `usual`, which must be the same on all ranks.
    """
    return unpack(gather_rows(pack(own, usual)), own)


def pack(own: bytes, usual: int) -> torch.Tensor:
    """Returns a row of a fixed size, with as much of those bytes as fits."""
    signed, width = _signed(own), _LENGTH_BYTES + TAG_BYTES + usual
    return _tensor(bytearray((len(signed).to_bytes(_LENGTH_BYTES, "big") + signed)[:width].ljust(width)))


def unpack(packed: torch.Tensor, own: bytes) -> list[bytearray]:
    """Returns every rank's bytes from the rows of `pack`. It takes a collective if some did not fit."""
    rows = _rows_of(packed)
    lengths, rows = [int.from_bytes(row[:_LENGTH_BYTES], "big") for row in rows], [row[_LENGTH_BYTES:] for row in rows]
    if max(lengths) > len(rows[0]):
        rows = _rows_of(gather_rows(_tensor(bytearray(_signed(own).ljust(max(lengths))))))
    return _verified([row[:length] for row, length in zip(rows, lengths, strict=True)])


def gather_rows(own: torch.Tensor) -> torch.Tensor:
    """Returns every rank's CPU tensor, stacked. All must have the same shape. It is also a barrier.

    It takes log N hops, by Bruck's algorithm, where gloo's own all-gather takes N - 1. In each hop a rank sends all the
    rows that it has so far.
    """
    if (size := dist.get_world_size()) == 1:
        return own[None]
    backend, rows = gloo(), own.new_empty(size, *own.shape)
    rank, rows[0] = backend.rank(), own
    counts, sends = [1 << hop for hop in range((size - 1).bit_length())], []
    # gloo sends only once it has heard that the receiver is ready, so all hops say that at the start.
    receives = [backend.recv([rows[count : 2 * count]], (rank + count) % size, _TAG) for count in counts]
    for count, receive in zip(counts, receives, strict=True):
        sends.append(backend.send([rows[: min(count, size - count)]], (rank - count) % size, _TAG))
        threads.wait(receive)
    for send in sends:
        threads.wait(send)
    return rows.roll(rank, 0)


def begin_sending(data: bytes, receiver: int) -> Callable[[], None]:
    """Begins to send bytes to one rank, and returns a function that waits until it has received them."""
    signed = _tensor(bytearray(_signed(data)))
    sends = [gloo().send([part], receiver, _PAIR_TAG) for part in (torch.tensor([len(signed)], device="cpu"), signed)]

    def wait() -> None:
        for send in sends:
            threads.wait(send)

    return wait


def receive(sender: int) -> bytearray:
    """Returns the bytes that a rank sends with `begin_sending`."""
    threads.wait(gloo().recv([size := torch.zeros(1, dtype=torch.int64, device="cpu")], sender, _PAIR_TAG))
    threads.wait(gloo().recv([_tensor(buffer := bytearray(int(size)))], sender, _PAIR_TAG))
    return _verified([buffer])[0]


def begin_barrier() -> dist.Work:
    """Begins a barrier over gloo, which takes log N hops. torch's own would choose NCCL."""
    work: dist.Work = gloo().barrier(dist.distributed_c10d.BarrierOptions())
    return work


def broadcast(data: bytes, source: int) -> bytearray:
    """Returns the source rank's bytes on every rank."""
    data = _signed(data)
    size = torch.tensor([len(data)], device="cpu")
    dist.broadcast(size, source)
    buffer = bytearray(data) if dist.get_rank() == source else bytearray(int(size))
    dist.broadcast(_tensor(buffer), source)
    return _verified([buffer])[0]


def agree_on(numbers: Sequence[int] | None, count: int) -> list[bool]:
    """Returns, for each of `count` positions, whether all ranks that pass numbers have the same one there."""
    own = [_LOWEST] * 2 * count if numbers is None else [*numbers, *(-number for number in numbers)]
    highest = torch.tensor(own, dtype=torch.int64, device="cpu")
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return (highest[:count] == -highest[count:]).tolist()


def _signed(data: bytes) -> bytes:
    return authentication.tag(authentication.job_key("messages"), data) + data


def _verified(messages: list[bytearray]) -> list[bytearray]:
    """Checks the messages' authentication tags, and returns the messages without them."""
    key, bodies = authentication.job_key("messages"), [message[TAG_BYTES:] for message in messages]
    for message, body in zip(messages, bodies, strict=True):
        if not authentication.is_authentic(message[:TAG_BYTES], key, body):
            raise dist.DistNetworkError(
                "A message between ranks is not authentic. Either its sender lacks the job's key, or the ranks are "
                "in different collectives."
            )
    return bodies


def _rows_of(table: torch.Tensor) -> list[bytearray]:
    rows, width = bytearray(table.numel()), table.shape[1]
    _tensor(rows).view_as(table).copy_(table)
    return [rows[start : start + width] for start in range(0, len(rows), width)]


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
