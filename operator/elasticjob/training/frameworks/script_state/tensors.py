"""Follows the tensors that a script keeps outside its model and its optimizer, such as a reference model's."""

import zlib
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.frameworks.script_state.owners import Owner
from elasticjob.training.model_state.sharding import local

_ELEMENTS = 4096  # of each tensor
_MOST_COMPARED = 50


@dataclass
class _Watched:
    label: str
    value: Any
    holder: MutableMapping[str, Any] | None  # a module's parameters or buffers, in which another tensor may replace it
    name: str
    version: int
    sample: Tensor

    @property
    def live(self) -> Any:
        return self.value if self.holder is None else self.holder.get(self.name)

    def has_changed(self, is_thorough: bool) -> bool:
        if self.live is self.value and _version(self.value) == self.version and not is_thorough:
            return False
        sample = sample_of(self.live)
        if sample is None or not torch.equal(sample.cpu(), self.sample):
            return True
        is_all_seen = len(sample) == self.live.nbytes
        return not is_all_seen and self.live is self.value and _version(self.value) != self.version


class OutsideTensors:
    """Detects which tensors outside the model and the optimizer have changed since training began.

    PyTorch's version counter misses writes through `.data`. Only a thorough check, which compares a sample of the
    values, finds those.
    """

    def __init__(self, owners: dict[str, Owner], models: Collection[nn.Module]) -> None:
        inside = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
        seen = {*map(id, inside), *map(_address, inside)}
        self._watched: dict[str, _Watched] = {}
        for key, owner in owners.items():
            for holder, name, value in _arrays_of(owner):
                if {id(value), _address(value)} & seen or (sample := sample_of(value)) is None:
                    continue
                seen.add(id(value))
                label = owner.label_of(name)
                self._watched[f"{key}.{name}"] = _Watched(label, value, holder, name, _version(value), sample.cpu())

    def find_changed(self, is_thorough: bool) -> str | None:
        """Returns the label of a tensor that has changed, or None."""
        return next((found.label for found in self._watched.values() if found.has_changed(is_thorough)), None)

    def fingerprints(self) -> dict[str, int]:
        """Returns checksums of some initial weights of the modules outside the state, by label."""
        weights = [found for found in self._watched.values() if found.holder is not None]
        return {
            found.label: zlib.crc32(bytes(found.sample.tolist()))
            for found in weights[:: len(weights) // _MOST_COMPARED + 1]
        }

    def changes(self) -> dict[str, Tensor]:
        """Returns this rank's values of the tensors that have changed."""
        changed = {key: found.live for key, found in self._watched.items() if found.has_changed(is_thorough=True)}
        return {key: _as_tensor(value).cpu() for key, value in changed.items() if value is not None}

    def restore(self, changes: dict[str, Tensor]) -> None:
        for key in changes.keys() & self._watched.keys():
            found, saved = self._watched[key], changes[key]
            if (live := _as_tensor(found.live)).shape == saved.shape:
                live.copy_(saved)
            elif found.holder is not None:
                found.holder[found.name] = saved.to(live.device)


def _arrays_of(owner: Owner) -> Iterator[tuple[Any, str, Any]]:
    if (module := owner.outside_module) is not None:
        for holder in (module._parameters, module._buffers):
            yield from ((holder, name, tensor) for name, tensor in holder.items() if tensor is not None)
    for name, value in owner.space.items():
        for path, leaf in containers.leaves(value) if owner.is_the_scripts(name) and not owner.saves_itself else ():
            if containers.is_array(leaf) or (path and isinstance(leaf, Tensor)):
                yield None, name + path, leaf


def _as_tensor(value: Any) -> Tensor:
    return local(value).detach() if isinstance(value, Tensor) else torch.from_numpy(value)


def _version(value: Any) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _address(value: Any) -> int:
    """Returns the address of its memory, which its views share."""
    is_dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return (value.untyped_storage().data_ptr() if is_dense else 0) or id(value)


def sample_of(value: Any) -> Tensor | None:
    """Returns the bytes of evenly spaced elements, or None if it is of a kind that can't be read so."""
    with suppress(TypeError, RuntimeError, AttributeError, ValueError):
        if not isinstance(value, Tensor):
            elements = torch.tensor(value.flat[:: value.size // _ELEMENTS + 1])
        elif value.is_meta or hasattr(value, "ds_id"):  # DeepSpeed swaps the latter's data in and out
            return None
        else:
            elements = _as_tensor(value).reshape(-1)[:: value.numel() // _ELEMENTS + 1]
        return elements.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return None
