"""The state that scripts keep in plain attributes, where no `state_dict` has it."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn

_NUMBERS = (bool, int, float)


class Numbers:
    """The numbers that some objects have as attributes, such as a callback's count of evaluations without progress.

    Only those that have changed since training began count. The others may rightly differ by rank.
    """

    def __init__(self, owners: Iterable[Any], ignored: Collection[str] = ()) -> None:
        self._ignored, seen = ignored, Counter[str]()
        self.owners: dict[str, Any] = {}  # by class, because a script may give rank 0 more callbacks than the others
        for owner in owners:
            seen[kind := type(owner).__name__] += 1
            self.owners[f"{kind} {seen[kind]}"] = owner
        self._first = {
            key: {name: value for name, value in vars(owner).items() if _is_number(value) or value is None}
            for key, owner in self.owners.items()
        }

    def changes(self) -> dict[str, dict[str, Any]]:
        return {key: changed for key in self.owners if (changed := self._changes_of(key))}

    def restore(self, changes: dict[str, dict[str, Any]]) -> None:
        for key, owner in self.owners.items():
            first = self._first[key]
            vars(owner).update({name: first[name] for name in self._changes_of(key) if name in first})
            vars(owner).update(changes.get(key, {}))

    def _changes_of(self, key: str) -> dict[str, Any]:
        first, changes = self._first[key], {}
        for name, value in vars(self.owners[key]).items():
            if value is first.get(name) or name in self._ignored or not _is_number(value):
                continue
            if isinstance(value, Tensor):  # which is not compared, because that would wait for its GPU
                changes[name] = value.detach()
            elif isinstance(first.get(name), Tensor) or value != first.get(name):
                changes[name] = value if type(value) in _NUMBERS else value.item()
        return changes


def _is_number(value: Any) -> bool:
    """Python's, NumPy's or torch's."""
    kind = type(value)
    return kind in _NUMBERS or ((kind is Tensor or kind.__module__ == "numpy") and getattr(value, "shape", None) == ())


class Switches:
    """Which of a model's parameters are frozen, and which of its modules train. A script may change that as it goes."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters, self._modules = list(model.parameters()), list(model.modules())

    def read(self) -> str:
        """As text, because it is copied at each commit."""
        switches = [parameter.requires_grad for parameter in self._parameters] + [m.training for m in self._modules]
        return bytes(switches).hex()

    def restore(self, text: str) -> None:
        switches = map(bool, bytes.fromhex(text))
        for parameter, is_on in zip(self._parameters, switches, strict=False):
            parameter.requires_grad_(is_on)
        for module, is_on in zip(self._modules, switches, strict=False):
            module.training = is_on
