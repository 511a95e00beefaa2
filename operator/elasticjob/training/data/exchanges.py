"""Exchanges a Stream's lane positions and surplus samples between ranks."""

import bisect
import io
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from elasticjob.training.groups import messages
from elasticjob.training.groups.exchange import Message
from elasticjob.training.model_state import unpickling

_LEAST_BYTES = 256


class Gatherer:
    """Gathers a value from every rank. It sizes its buffer by the previous call, so one collective usually suffices."""

    def __init__(self) -> None:
        self._room = _LEAST_BYTES

    def gather(self, own: Any) -> list[Any]:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return [own]
        return self._values(messages.gather_bytes(pickle.dumps(own), self._room))

    def message(self, own: Any, receive: Callable[[list[Any]], None]) -> Message:
        """Returns a message for the ranks' exchange, which calls `receive` with every rank's value."""
        data = pickle.dumps(own)
        return Message(messages.pack(data, self._room), lambda rows: receive(self._values(messages.unpack(rows, data))))

    def _values(self, found: list[bytearray]) -> list[Any]:
        self._room = _LEAST_BYTES + max(map(len, found))
        return list(map(unpickling.loads, found))


def even_out(
    own: list[Any], places: Sequence[int], shares: Sequence[range], rank: int, ranks_a_sample: int
) -> tuple[list[Any], int]:
    """Rebalances a batch. Returns this rank's samples, and the largest count on any rank. All ranks call it.

    `own` is what this rank has read, and `places` has each sample's position in its row. Once some lanes have ended,
    the ranks that read the others have more than their shares. Sending the surplus is cheaper than having more ranks
    open those lanes, since a file may have to be read from its start.
    """
    ends = [share.stop for share in shares]
    counts = Counter(bisect.bisect_right(ends, place) for place in places)
    spare = []
    for other, share in enumerate(shares):
        if counts[other] > len(share):
            source = other * ranks_a_sample
            data = _pickled(own[len(share) :]) if dist.get_rank() == source else b""
            spare += unpickling.loads(messages.broadcast(data, source))
    own, largest = own[: len(shares[rank])], 0
    for other, share in enumerate(shares):
        room = max(0, len(share) - counts[other])
        added, spare = spare[:room], spare[room:]
        largest = max(largest, len(share) - room + len(added))
        if other == rank:
            own += added
    return own, largest


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Clones a tensor that is a view, since pickle would write its whole storage, which may be a whole file."""
        if type(value) is Tensor and value._base is not None:
            return value.clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _pickled(samples: list[Any]) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(samples)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"A Stream's samples must be picklable, so that ranks can share them out where files end: {error}"
        ) from error
    return file.getvalue()
