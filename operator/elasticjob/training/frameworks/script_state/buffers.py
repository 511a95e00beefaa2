"""Follows the model's buffers that a new process would not load from a `state_dict`.

Those are the ones that are not persistent, and the ones that get their first tensor during training. Quantized
weights are followed too, because no pass keeps a copy of them to go back to.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from elasticjob.training.frameworks.script_state.tensors import sample_of
from elasticjob.training.model_state import digests, quantized
from elasticjob.training.model_state.parts import is_like
from elasticjob.training.model_state.sharding import local

_KINDS = {True: "persistent buffer", False: "buffer"}  # the start of a key among the tensors of an export


class UnsavedBuffers:
    """Detects which of those have changed since training began."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._modules = model, dict(model.named_modules())
        self._first = {
            (path, name): _values(name, buffer) if _is_followed(module, name) else None
            for path, module, name, buffer in self._filled()
        }

    def find_changed(self, is_thorough: bool) -> str | None:
        """Returns the label of such a buffer, or None. DDP writes to all buffers, so only their values can tell."""
        paths = (f"{path}.{name}".lstrip(".") for path, _, name, _ in self._changed(is_thorough))
        return next((f"the buffer {path}" for path in paths), None)

    def backdating(self) -> Callable[["UnsavedBuffers"], None]:
        """Returns a function that makes the changes so far count for a later tracker too."""
        changed = {(path, name) for path, _, name, _ in self._changed(is_thorough=True)}

        def backdate(later: UnsavedBuffers) -> None:
            later._first = {place: first for place, first in later._first.items() if place not in changed}

        return backdate

    def changes(self) -> dict[str, Tensor]:
        return {
            f"{_KINDS[_is_persistent(module, name)]}:{path}.{name}": buffer.detach().cpu()
            for path, module, name, buffer in self._changed(is_thorough=True)
        }

    def persistent(self) -> dict[str, Tensor]:
        """Returns the persistent buffers. A framework's checkpoint has only those of rank 0."""
        return {
            f"{_KINDS[True]}:{path}.{name}": buffer.detach()
            for path, module, name, buffer in self._filled()
            if not _is_followed(module, name) and type(buffer) is Tensor and buffer.layout == torch.strided
        }

    def restore(self, changes: dict[str, Tensor]) -> None:
        for key, saved in changes.items():
            kind, _, place = key.partition(":")
            if kind in _KINDS.values():
                path, _, name = place.rpartition(".")
                live = self._modules[path]._buffers.get(name)
                if live is not None and is_like(live, saved) and not live.is_inference():
                    live.detach().copy_(saved)  # something else may refer to it
                    continue
                device = (next(self._model.parameters()) if live is None else live).device
                self._modules[path].register_buffer(name, saved.to(device, copy=True), kind == _KINDS[True])

    def _filled(self) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        for path, module in self._modules.items():
            yield from ((path, module, name, buffer) for name, buffer in module._buffers.items() if buffer is not None)

    def _changed(self, is_thorough: bool) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        for path, module, name, buffer in self._filled():
            first = self._first.get((path, name))
            now = _values(name, buffer) if is_thorough and first is not None else None
            if (path, name) not in self._first or (first is not None and now is not None and _differ(first, now)):
                yield path, module, name, buffer


def _is_persistent(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def _is_followed(module: nn.Module, name: str) -> bool:
    return not _is_persistent(module, name) or quantized.is_weight(name, module._buffers[name])


def _values(name: str, buffer: Tensor) -> Tensor | None:
    if quantized.is_weight(name, buffer):
        return torch.tensor([digests.checksum([local(buffer)], with_devices=False)], device="cpu")
    sample = sample_of(buffer)
    return None if sample is None else sample.cpu().view(buffer.dtype)


def _differ(first: Tensor, now: Tensor) -> bool:
    """Whether the values differ. FSDP's mixed precision casts a buffer in the first pass, which is no change."""
    return not torch.equal(first.to(now.dtype).view(torch.uint8), now.view(torch.uint8))
