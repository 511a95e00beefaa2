"""Follows the tensors that a script keeps outside its model and its optimizer, such as a reference model's."""

import zlib
from collections.abc import Callable, Collection, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.frameworks.script_state.owners import Owner
from elasticjob.training.model_state.samples import Sample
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
    is_data: bool  # which a DataLoader's workers have copies of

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
                self._watched[f"{key}.{name}"] = _Watched(
                    label, value, holder, name, _version(value), sample.cpu(), owner.is_data
                )
        self._keys = {id(found.value): key for key, found in self._watched.items()}
        self._carried: set[str] = set()
        self._sample_anew()

    def find_changed(self, is_thorough: bool, carries: bool = False) -> str | None:
        """Returns the label of a tensor that has changed, or None. With `carries`, one changed in place is carried."""
        for key, found in self._watched.items():
            is_in_place = found.live is found.value
            if not (key in self._carried and is_in_place) and found.has_changed(is_thorough):
                if found.is_data or not (carries and is_in_place and type(found.value) in (Tensor, nn.Parameter)):
                    return found.label
                self._carried.add(key)
                self._sample_anew()
        return None

    def backdating(self) -> Callable[["OutsideTensors"], None]:
        """Returns a function that makes the changes so far count for a later tracker too."""
        changed = {id(found.live): found for found in self._watched.values() if found.has_changed(is_thorough=True)}
        return lambda later: later._watched.update(
            {later._keys[at]: changed[at] for at in changed.keys() & later._keys}
        )

    def carried(self) -> dict[str, Tensor]:
        """Returns the live tensors that are carried to other ranks, by their keys."""
        return {key: self._watched[key].value.detach() for key in sorted(self._carried)}

    def find_carried(self, outside_modules: bool = False) -> str | None:
        """Returns the label of a carried tensor, or None."""
        found = (self._watched[key] for key in sorted(self._carried))
        return next((one.label for one in found if one.holder is None or not outside_modules), None)

    def carry(self, tensors: dict[str, Tensor]) -> None:
        """Loads what `carried` has returned on any rank."""
        for key in sorted(tensors.keys() - self._watched.keys()):
            raise UnsupportedScript(f"Training changes {key}, which not every rank has", "Make it on every rank")
        self.restore(tensors)
        if not self._carried.issuperset(tensors):
            self._carried.update(tensors)
            self._sample_anew()

    def key_of(self, tensor: Tensor) -> str | None:
        return self._keys.get(id(tensor))

    def live(self, key: str) -> Any:
        return self._watched[key].live

    def label(self, key: str) -> str:
        return self._watched[key].label

    def watch(self) -> Callable[[], list[Tensor]]:
        """Returns a function that tells, as `Sample.differences` does, whether any tensor has been changed since."""
        samples, versions = self._samples, [_version(found.value) for found in self._watched.values()]
        for sample in samples:
            sample.take()

        def differences() -> list[Tensor]:
            if versions != [_version(found.value) for found in self._watched.values()]:
                return [torch.ones((), dtype=torch.bool, device="cpu")]
            return [found for sample in samples for found in sample.differences()]

        return differences

    def _sample_anew(self) -> None:
        """Samples the modules' weights, the other tensors and the carried ones apart, so that none are crowded out."""
        groups: dict[Any, list[Tensor]] = {}
        for key, found in self._watched.items():
            if isinstance(found.value, Tensor) or found.value.flags.writeable:
                with suppress(TypeError, ValueError):  # an array of a kind that torch lacks
                    groups.setdefault((key in self._carried, found.holder is None), []).append(_as_tensor(found.value))
        self._samples = list(map(Sample, groups.values()))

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
