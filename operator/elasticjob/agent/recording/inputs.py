"""Finds out which samples a script trains on, from what its model is called with.

A DataLoader alone would not tell: scripts skip batches, frameworks read ahead, and some scripts have none.
"""

import ctypes
import hashlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from elasticjob.protocol.recording import Inputs

_BATCHES_REMEMBERED = 1024  # tensors, in fact: a framework may load all the batches of a step before the first is used


class InputWatcher:
    """Calls back with the samples of each outermost call of a module that is being trained."""

    def __init__(self, on_inputs: Callable[[Inputs], None]) -> None:
        self.has_seen_batch_norm = False
        self._on_inputs = on_inputs
        self._loaded: deque[tuple[str, list[int]]] = deque(maxlen=_BATCHES_REMEMBERED)
        self._calls = threading.local()

    def watch_modules(self, modules: Any) -> None:
        call, calls = modules.Module.__call__, self._calls

        def watched_call(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if "BatchNorm" in type(module).__name__ and module.training:
                self.has_seen_batch_norm = True
            if getattr(calls, "is_inside", False):
                return call(module, *arguments, **keywords)
            self._note_call(module, arguments, keywords)
            calls.is_inside = True
            try:
                return call(module, *arguments, **keywords)
            finally:
                calls.is_inside = False

        modules.Module.__call__ = watched_call

    def watch_loaders(self, loaders: Any) -> None:
        """Remembers each batch's indices, which name a sample however it was padded or augmented."""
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
                self._loaded.extend((_digest(_bytes(t)), list(map(int, indices))) for _, t in _tensors(batch))
            return batch

        iterator.__next__, iterator._next_index, iterator._reset = noted_batch, noted_index, noted_reset

    def _note_call(self, module: Any, *arguments: Any) -> None:
        torch = sys.modules["torch"]
        is_recomputing = torch._C._current_graph_task_id() != -1
        if not torch.is_grad_enabled() or is_recomputing or not any(p.requires_grad for p in module.parameters()):
            return
        tensors = list(_tensors(arguments))
        if not tensors or tensors[0][1].grad_fn:  # that is another module's output
            return
        named = dict(reversed(tensors))
        batch = named.get("input_ids", tensors[0][1])
        with suppress(RuntimeError):  # it has no memory of its own, as under vmap
            digest, mask = _digest(_bytes(batch)), named.get("attention_mask")
            indices = next((indices for loaded, indices in reversed(self._loaded) if loaded == digest), None)
            data = _bytes(batch * mask if mask is not None and mask.shape == batch.shape else batch)
            size = len(data) // len(batch)
            # Without its padding, a sample is the same in any batch.
            rows = (data[start : start + size].strip(b"\0") for start in range(0, len(data), size))
            self._on_inputs(Inputs(list(map(_digest, rows)), indices))


def _tensors(value: Any, name: Any = None) -> Iterator[tuple[Any, Any]]:
    """The plain tensors in a batch, each with its key if it has one."""
    torch = sys.modules["torch"]
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item, name)
    elif isinstance(value, torch.Tensor) and _is_plain(value):
        yield name, value


def _is_plain(tensor: Any) -> bool:
    is_dense = tensor.layout is sys.modules["torch"].strided and not (tensor.is_nested or tensor.is_meta)
    return bool(is_dense and tensor.dim() and tensor.numel() and type(tensor).__name__ != "DTensor")


def _bytes(tensor: Any) -> bytes:
    dense = tensor.detach().cpu().contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)  # without NumPy, a tensor has no buffer


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()
