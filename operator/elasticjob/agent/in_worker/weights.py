"""Recognises an optimizer's weights: in what a script saves or loads, and from one process to the next.

A script may copy, cast, gather or rename its tensors before it saves them, so they are recognised by their shapes.
"""

import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from types import ModuleType
from typing import Any

import torch

Shape = tuple[int, ...]

_MOST_OBJECTS = 50_000  # a cached dataset may have millions
_MOST_ITEMS = 5_000
_TENSORS, _VALUES = 24, 32


@dataclass
class SavedContents:
    """The tensors and keys in a saved or loaded object, which tell a checkpoint from any other file."""

    shapes: set[Shape] = field(default_factory=set)
    keys: set[str] = field(default_factory=set)
    tensors: list[torch.Tensor] = field(default_factory=list)

    @property
    def has_optimizer(self) -> bool:
        return any("param_groups" in key for key in self.keys)

    @property
    def has_modules(self) -> bool:
        return any(key.endswith((".weight", "_flat_param")) for key in self.keys)


def contents_of(value: Any) -> SavedContents:
    """Finds the tensors in containers, modules and other objects."""
    found, waiting, seen = SavedContents(), deque([value]), set[int]()
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            break
        if isinstance(value := waiting.popleft(), str | bytes | int | float | type | ModuleType) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if not value.is_nested:
                found.tensors.append(value)
                found.shapes.add(tuple(value.shape))
        elif isinstance(value, list | tuple):
            waiting.extend(islice(value, _MOST_ITEMS))
        elif items := value if isinstance(value, dict) else getattr(value, "__dict__", None):
            found.keys.update(key for key in islice(items, _MOST_ITEMS) if isinstance(key, str))
            waiting.extend(islice(items.values(), _MOST_ITEMS))
    return found


class Weights:
    """The parameters that one optimizer trains, with digests of some of them as they are now."""

    def __init__(self, optimizer: Any) -> None:
        trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self._shapes = {tuple(parameter.shape) for parameter in trained}
        # FSDP1 and DeepSpeed give an optimizer flat shards, whose lengths depend on the world size.
        self._is_flat = all(len(shape) == 1 for shape in self._shapes)
        self.layout = _digest([None if self._is_flat else tuple(parameter.shape) for parameter in trained])
        stride = len(trained) // _TENSORS | 1  # odd, because weights and biases take turns
        chosen = [parameter for parameter in trained[::stride] if parameter.numel()][:_TENSORS]
        self._chosen = [(weakref.ref(parameter), digest_of(parameter)) for parameter in chosen]

    @property
    def digests(self) -> set[str]:
        return {digest for _, digest in self._chosen}

    def are_the_same_tensors(self, other: "Weights") -> bool:
        return all(own() is theirs() for (own, _), (theirs, _) in zip(self._chosen, other._chosen, strict=False))

    def may_be_in(self, contents: SavedContents) -> bool:
        """Whether the contents have at least half of these shapes, or could be these weights unflattened."""
        is_unflattened = self._is_flat and (contents.has_modules or contents.has_optimizer)
        return bool(self._shapes) and (is_unflattened or 2 * len(self._shapes & contents.shapes) >= len(self._shapes))

    def are_in(self, contents: SavedContents) -> bool:
        """Whether the contents hold these weights.

        Like `may_be_in`, but if only one shape matches, as a batch's might, the values must match too.
        """
        if not self.may_be_in(contents):
            return False
        if len(self._shapes & contents.shapes) != 1 or contents.has_optimizer or contents.has_modules:
            return True
        return any(
            _first_values(tensor).tolist() == _first_values(parameter).to(tensor.dtype).tolist()
            for parameter, _ in self._alive()
            for tensor in islice((found for found in contents.tensors if found.shape == parameter.shape), _TENSORS)
        )

    def outdated_digests(self, contents: SavedContents) -> set[str]:
        """Returns the original digests of the parameters that have changed since, and are among the contents."""
        alive = self._alive()
        saved = {digest for p, digest in alive if self._is_flat or tuple(p.shape) in contents.shapes}
        return saved - {digest_of(parameter) for parameter, _ in alive}

    def _alive(self) -> list[tuple[torch.Tensor, str]]:
        return [(parameter, digest) for held, digest in self._chosen if (parameter := held()) is not None]


def digest_of(tensor: torch.Tensor) -> str:
    """Hashes a tensor's shape and first values. If it is sharded, rank 0 has those values at any world size."""
    return _digest((tuple(tensor.shape), _first_values(tensor).tolist()))


def share_half(recorded: set[str], digests: Iterable[str]) -> bool:
    """Whether at least half of the recorded digests are among `digests`. The rest may be of an unseeded layer."""
    return bool(recorded) and 2 * len(recorded.intersection(digests)) >= len(recorded)


def encode(first_weights: Mapping[str, set[str]]) -> tuple[str, ...]:
    """Returns one string for each layout: the layout and its digests, separated by spaces."""
    return tuple(" ".join([layout, *sorted(digests)]) for layout, digests in first_weights.items())


def decode(lines: Iterable[str]) -> dict[str, set[str]]:
    return {words[0]: set(words[1:]) for words in map(str.split, lines) if words}


def _first_values(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor's local shard needs no collective
    return local.detach().reshape(-1)[:_VALUES]


def _digest(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"
