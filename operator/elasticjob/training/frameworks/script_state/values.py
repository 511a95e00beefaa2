"""Reads, writes and perturbs what a pass may leave for later ones: the script's attributes, and the buffers."""

import copy
import json
import math
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.frameworks.patches import package_of
from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.frameworks.script_state.attributes import Attributes
from elasticjob.training.frameworks.script_state.spaces import Cells
from elasticjob.training.model_state import quantized
from elasticjob.training.model_state.parts import is_like
from elasticjob.training.model_state.sharding import local

Name = tuple[str, str]  # an owner's key and an attribute, or BUFFER and a buffer's path
Summary = dict[Name, str]

BUFFER = "buffer"
_MOST_NUMBERS = 256  # in a value that is sent to all ranks in every step


class Values:
    """The script's attributes and the model's buffers in one training."""

    def __init__(self, model: nn.Module, attributes: Attributes) -> None:
        self._attributes, self._modules = attributes, dict(model.named_modules())
        # Batch statistics differ by rank, but training does not read them.
        modules = {path: m for path, m in self._modules.items() if not isinstance(m, nn.modules.batchnorm._NormBase)}
        self._buffers = {
            (BUFFER, f"{path}.{name}".lstrip(".")): (module._buffers, name)
            for path, module in modules.items()
            for name, buffer in module._buffers.items()
            if not quantized.is_weight(name, buffer)  # `UnsavedBuffers` refuses a script that changes one
        }

    def summary(self) -> Summary:
        """Returns a string for each value, which is the same on any rank that has the same value."""
        owners, found = self._attributes.owners, dict[Name, str]()
        for key, values in self._attributes.changes().items():
            names = [name for name in values if name not in owners[key].framework_names]
            found |= {(key, name): _summary_of(owners[key].space[name]) for name in names}
        buffers = {name: holder[at] for name, (holder, at) in self._buffers.items()}
        sums = {name: _sums_of(buffer) for name, buffer in buffers.items() if buffer is not None}
        for device in {row.device for row in sums.values()}:  # one wait for each GPU, and not for each buffer
            names_there = [name for name, row in sums.items() if row.device == device]
            rows = torch.stack([sums[name] for name in names_there]).tolist()
            found |= {name: repr((buffers[name].numel(), row)) for name, row in zip(names_there, rows, strict=True)}
        return found

    def label(self, name: Name) -> str:
        return f"the buffer {name[1]}" if name[0] == BUFFER else self._attributes.label(*name)

    def in_source(self, name: Name) -> str:
        """Returns a variable's name, or an attribute's with a dot before it."""
        holder, at = self.place_of(name)
        return at if isinstance(holder, Cells) or "__builtins__" in holder else f".{at}"

    def is_number(self, name: Name) -> bool:
        """Whether that attribute is a single number, like a counter. A list of a rank's own losses is only for logs."""
        return name[0] != BUFFER and containers.is_number(self._attributes.owners[name[0]].space.get(name[1]))

    def read(self, name: Name) -> str | None:
        """Returns a value as JSON, or None unless `write` would bring it back whole, and it is small."""
        holder, at = self.place_of(name)
        value = holder.get(at, ...)
        is_fit = (name[0] == BUFFER or containers.is_plain(value)) and _size_of(value) <= _MOST_NUMBERS
        return json.dumps(containers.encode(value)) if is_fit else None

    def write(self, name: Name, text: str) -> None:
        """Undoes `read`, in place if it can."""
        (holder, at), value = self.place_of(name), containers.decode(json.loads(text))
        if name[0] == BUFFER and is_like(holder[at], value) and not holder[at].is_inference():
            holder[at].detach().copy_(value)
        else:
            holder[at] = containers.restored(holder.get(at), value)

    def place_of(self, name: Name) -> tuple[Any, str]:
        """Returns the dictionary that holds a value, and its key there."""
        owner = self._attributes.owners.get(name[0])
        return self._buffers.get(name) or (owner.space if owner else {}, name[1])

    def disturb(self, names: Collection[Name]) -> None:
        """Changes the named values to ones that another rank might have."""
        for holder, at in map(self.place_of, names):
            if at in holder:
                holder[at] = _disturbed(holder[at])

    def remember(self) -> Callable[[], None]:
        """Returns a function that restores the current values, including batch statistics and torchmetrics' states."""
        go_back, modules = self._attributes.remember(), self._modules.values()
        metrics = [m for m in modules if any(package_of(kind) == "torchmetrics" for kind in type(m).__mro__)]
        holders: list[Any] = [*(module._buffers for module in modules), *map(vars, metrics)]
        live = ((holder, name) for holder in holders for name in holder if not quantized.is_weight(name, holder[name]))
        kept = [(holder, name, holder[name], _copy_of(holder[name])) for holder, name in live]

        def go_back_in_all() -> None:
            go_back()
            for holder, name, value, contents in kept:
                holder[name] = value
                if isinstance(value, Tensor):
                    value.detach().copy_(contents)
                elif isinstance(value, list):
                    value[:] = contents

        return go_back_in_all


def differences(one: Summary, other: Summary) -> set[Name]:
    """Returns the names of the values that differ between two summaries."""
    return {name for name, _ in one.items() ^ other.items()}


def _size_of(value: Any) -> float:
    """Counts the numbers and characters in a value. It is infinite for what JSON would alter, like NumPy's scalars."""
    if isinstance(value, containers.KINDS):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return math.inf if len(value) > _MOST_NUMBERS else sum(map(_size_of, items))
    if type(value) is Tensor and value.layout == torch.strided and not value.is_complex():
        return value.numel()
    return len(value) if type(value) is str else 1 if type(value) in (bool, int, float, type(None)) else math.inf


def _copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else list(value) if isinstance(value, list) else value


def _sums_of(tensor: Tensor) -> Tensor:
    elements = local(tensor).detach().to_dense().reshape(-1).double()
    return torch.stack([elements.sum(), elements[::2].sum()])


def _summary_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return repr((value.numel(), _sums_of(value).tolist()))
    if isinstance(value, containers.KINDS):
        items = list(map(_summary_of, containers.ends(value)))
        return repr((len(value), sorted(items) if isinstance(value, set) else items))
    return repr(value)


def _disturbed(value: Any) -> Any:
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update({key: _disturbed(item) for key, item in value.items()})
        return result
    if isinstance(value, list | deque):
        items = copy.copy(value)
        items.clear()
        items.extend(map(_disturbed, value))
        return items
    if isinstance(value, Tensor):
        return ~value if value.dtype == torch.bool else value * 1.5 + 1 if value.is_floating_point() else value + 1
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int) else value * 1.5 + 1 if containers.is_number(value) else value
