"""Tracks the dataset indices of the batches that DataLoaders yield. They identify a sample even if it is augmented."""

import ctypes
import hashlib
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_REMEMBERED = 256  # a framework may load all the batches of a step before the first is used


class _Batch(NamedTuple):
    indices: list[int]
    digests: set[str]
    tensors: list[weakref.ref[Any]]
    loader: int  # the id of its iterator


class LoadedBatches:
    """The batches that have been loaded, and not yet trained on."""

    def __init__(self) -> None:
        self._waiting: deque[_Batch] = deque(maxlen=_REMEMBERED)
        self._in_use: _Batch | None = None

    def watch_loaders(self, loaders: Any) -> None:
        iterator = loaders._BaseDataLoaderIter
        next_batch, next_index, reset = iterator.__next__, iterator._next_index, iterator._reset

        def asked_for(batches: Any) -> deque[Any]:
            return vars(batches).setdefault("_elasticjob_indices", deque())  # type: ignore[no-any-return]

        def noted_reset(batches: Any, *arguments: Any, **keywords: Any) -> None:
            asked_for(batches).clear()
            reset(batches, *arguments, **keywords)

        def noted_index(batches: Any) -> Any:
            asked_for(batches).append(indices := next_index(batches))
            return indices

        def noted_batch(batches: Any) -> Any:
            batch, asked = next_batch(batches), asked_for(batches)
            indices = asked.popleft() if asked else None
            if isinstance(indices, list) and all(hasattr(index, "__index__") for index in indices):
                own = [tensor for _, tensor in tensors_in(batch)]
                digests, references = {digest(bytes_of(tensor)) for tensor in own}, list(map(weakref.ref, own))
                self._waiting.append(_Batch(list(map(int, indices)), digests, references, id(batches)))
            return batch

        iterator.__next__, iterator._next_index, iterator._reset = noted_batch, noted_index, noted_reset

    def end_step(self) -> None:
        """Forgets the current batch, so that a later input from no DataLoader is not mistaken for it."""
        self._in_use = None

    def take(self, given: Any) -> list[int] | None:
        """Returns the dataset indices of the batch that this model input was made from, or None if there is none.

        If the script has changed the tensor, it picks the oldest batch that the script still references. Skipped
        batches have been freed, and prefetched ones are newer.
        """
        wanted, waiting = digest(bytes_of(given)), list(self._waiting)
        same = [batch for batch in waiting if wanted in batch.digests]
        if same or not (self._in_use and wanted in self._in_use.digests):
            latest = [batch for batch in same or waiting if batch.loader == (same or waiting)[-1].loader]
            held = (batch for batch in latest if any(tensor() is not None for tensor in batch.tensors))
            self._in_use = next(held, latest[-1] if latest else self._in_use)
            while any(batch is self._in_use for batch in self._waiting):
                self._waiting.popleft()
        return self._in_use.indices if self._in_use else None


def tensors_in(value: Any, name: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yields the dense, non-empty tensors in a batch, each with its key if it has one. DTensors are left out."""
    torch = sys.modules["torch"]
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, name)
    elif isinstance(value, torch.Tensor) and _is_plain(value):
        yield name, value


def _is_plain(tensor: Any) -> bool:
    is_dense = tensor.layout is sys.modules["torch"].strided and not (tensor.is_nested or tensor.is_meta)
    return bool(is_dense and tensor.dim() and tensor.numel() and type(tensor).__name__ != "DTensor")


def bytes_of(tensor: Any) -> bytes:
    dense = tensor.detach().cpu().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)  # without NumPy, a tensor has no buffer


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()
