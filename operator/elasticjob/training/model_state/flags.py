"""Follows each parameter's `requires_grad` and each module's training mode, which are in no `state_dict`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from elasticjob.training.model_state import trees


class Flags:
    """Reads and sets the `requires_grad` and `training` flags of some parts of a State.

    Only flags that have changed since the parts were built are recorded. So a script may also set a flag from the
    current step as it builds a part, and an older record does not undo that.
    """

    def __init__(self, parts: Mapping[str, Any]) -> None:
        modules = {
            _name(*path, inner): module
            for path, root in trees.leaves(parts, nn.Module).items()
            for inner, module in root.named_modules()
        }
        # Parameters are looked up through their module, because FSDP swaps them.
        self._parameters: list[tuple[Any, str]] = []
        self._modules, self._names = list(modules.values()), [f"{name}.training" for name in modules]
        owners: dict[str, Any] = {name: module._parameters for name, module in modules.items()}
        owners |= {_name(*path): {"": found} for path, found in trees.leaves(parts, nn.Parameter).items()}
        for name, owner in owners.items():
            for key in (key for key, parameter in owner.items() if parameter is not None):
                self._parameters.append((owner, key))
                self._names.append(_name(name, key, "requires_grad"))
        self._built = self._latest = self._read()
        self._changes: dict[str, bool] = {}

    def changes(self) -> dict[str, bool]:
        """Returns the flags that are no longer as they were built, by name."""
        if (now := self._read()) != self._latest:
            rows = zip(self._names, now, self._built, strict=True)
            self._latest, self._changes = now, {name: flag for name, flag, built in rows if flag != built}
        return self._changes

    def restore(self, changes: Mapping[str, bool]) -> None:
        """Restores the flags from an earlier result of `changes`."""
        flags = (changes.get(name, built) for name, built in zip(self._names, self._built, strict=True))
        for module, flag in zip(self._modules, flags, strict=False):
            module.training = flag
        for (owner, key), flag in zip(self._parameters, flags, strict=True):
            if key in owner and getattr(owner[key], "requires_grad", flag) != flag:
                owner[key].requires_grad = flag

    def _read(self) -> list[bool]:
        """Returns all flags. A parameter that was removed from its module, as by pruning, counts as frozen."""
        trained = [key in owner and getattr(owner[key], "requires_grad", False) for owner, key in self._parameters]
        return [module.training for module in self._modules] + trained


def _name(*path: Any) -> str:
    """Joins a path into a dotted name. As in a `state_dict`, activation checkpointing does not change it."""
    return ".".join(str(key) for key in path if key != "").replace("._checkpoint_wrapped_module", "")
