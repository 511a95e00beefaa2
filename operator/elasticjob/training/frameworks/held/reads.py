"""Lets a resumed job read an epoch's first batches again as it first did, when its steps came between those reads.

A shuffle buffer may share an RNG with dropout, and a curriculum may follow a number that a callback raises. Read
without the steps, such a loader would arrive at another place in its data.
"""

import gzip
import io
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from elasticjob.training.frameworks.script_state.attributes import Attributes
from elasticjob.training.model_state import generators

_AS_GZIP = 31
_END = object()


class Reads:
    """Records what the steps have changed before each of an epoch's reads, and repeats that from a saved record."""

    def __init__(self, attributes: Attributes, saved: Tensor | None) -> None:
        self._attributes = attributes
        self._saved = gzip.GzipFile(fileobj=io.BytesIO(b"" if saved is None else saved.numpy().tobytes()))
        self._record, self._compressor = bytearray(), zlib.compressobj(1, wbits=_AS_GZIP)
        self._numbers = attributes.numbers()  # as the last read has left them
        self._rows: dict[str, Tensor] = {}  # likewise, for the RNGs that the loader has used

    def following(self, batches: Iterator[Any]) -> Iterator[Any]:
        while (batch := self._read(batches)) is not _END:
            yield batch

    def export(self) -> Tensor:
        return torch.frombuffer(self._record + self._compressor.copy().flush(), dtype=torch.uint8)

    def _read(self, batches: Iterator[Any]) -> Any:
        if self._saved.peek(1):
            rows, numbers = pickle.load(self._saved)
            generators.write({kind: torch.from_numpy(row) for kind, row in rows.items()})
            for (key, name), number in numbers.items():
                self._attributes.owners[key].space[name] = number
        numbers = dict(self._attributes.numbers().items() - self._numbers.items())
        before, batch, after = generators.read_all(), next(batches, _END), generators.read_all()
        used = [kind for kind in before if not torch.equal(before[kind], after[kind])]
        shared = [kind for kind in used if not (kind in self._rows and torch.equal(before[kind], self._rows[kind]))]
        self._record += self._compressor.compress(pickle.dumps(({k: before[k].numpy() for k in shared}, numbers)))
        self._rows |= {kind: after[kind] for kind in used}
        self._numbers = self._attributes.numbers()
        return batch
