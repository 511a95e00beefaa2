"""What the ranks of a Stream send each other: where their lanes are, and samples that a rank has too many of."""

import bisect
import io
import pickle
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from elasticjob.training.groups import messages

_LEAST_BYTES = 256


class Gatherer:
    """Gathers a value from every rank. It leaves room for what the last one has needed, so one collective will do."""

    def __init__(self) -> None:
        self._room = _LEAST_BYTES

    def gather(self, own: Any) -> list[Any]:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return [own]
        found = messages.gather_bytes(pickle.dumps(own), self._room)
        self._room = _LEAST_BYTES + max(map(len, found))
        return list(map(pickle.loads, found))


def even_out(
    own: list[Any], places: Sequence[int], shares: Sequence[range], rank: int, ranks_a_sample: int
) -> tuple[list[Any], int]:
    """Returns this rank's samples of a batch, and the most that any rank has. All ranks call it.

    `own` is what this rank has read, and `places` has the place in its row of each of the batch's samples. Once lanes
    have ended, those who read the other lanes have more than their shares. Sending that on costs less than if more
    ranks opened those lanes, since a file may have to be read from its start.
    """
    ends = [share.stop for share in shares]
    counts = Counter(bisect.bisect_right(ends, place) for place in places)
    spare = []
    for other, share in enumerate(shares):
        if counts[other] > len(share):
            source = other * ranks_a_sample
            data = _pickled(own[len(share) :]) if dist.get_rank() == source else b""
            spare += pickle.loads(messages.broadcast(data, source))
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
        """Copies a tensor that is a view, since pickle would take all that it is a view of, such as a whole file."""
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
