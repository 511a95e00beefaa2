"""Finds the objects, modules and closures in which a script may keep state."""

import dis
import functools
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn
from torch.utils.data import Dataset, Sampler

from elasticjob.training.frameworks import callers
from elasticjob.training.frameworks.patches import package_of
from elasticjob.training.frameworks.script_state import containers

_MOST_OWNERS = 100_000
_MODULE_NAMES = frozenset(vars(nn.Module()))


@dataclass
class Owner:
    """One object whose attributes are followed."""

    label: str  # for messages
    space: MutableMapping[str, Any]
    framework_names: Collection[str] = ()  # of these, only numbers are followed
    has_only_numbers: bool = False  # all its other attributes are caches, or are a library's own
    saves_itself: bool = False  # it has a `state_dict`, which is trusted to have its tensors
    outside_module: nn.Module | None = None  # the object, if it is a module whose weights are not in the state

    def is_the_scripts(self, name: str) -> bool:
        """Whether that attribute is followed whatever its type."""
        return not (self.has_only_numbers or name in self.framework_names or name.startswith("__"))


def by_class(objects: Iterable[Any]) -> dict[str, Any]:
    """Names objects by their classes, because a script may give rank 0 more callbacks than the others."""
    seen, named = Counter[str](), {}
    for found in objects:
        seen[kind := type(found).__name__] += 1
        named[f"{kind} {seen[kind]}"] = found
    return named


def find(roots: dict[str, Any], models: Collection[nn.Module], data: Iterable[Any] = ()) -> dict[str, Owner]:
    """Returns the roots, the models' modules and all of the script's objects that those lead to, by lasting names.

    The weights of `models` are in the state. Of the objects in `data`, only numbers are followed.
    """
    search = _Search(roots, models)
    for key, found in by_class(data).items():
        if hasattr(found, "__dict__") and search.is_own(found):
            search.add(f"data {key}", found, has_only_numbers=True)
    return search.finish()


class _Search:
    def __init__(self, roots: dict[str, Any], models: Collection[nn.Module]) -> None:
        self._own_packages = {package_of(kind) for root in roots.values() for kind in type(root).__mro__}
        self._inside = {id(module) for model in models for module in model.modules()}
        self._is_sharded = any(hasattr(module, "_flat_param") for model in models for module in model.modules())
        self._owners: dict[str, Owner] = {}
        self._seen: set[int] = set()
        self._to_search: list[str] = []
        for key, root in roots.items():
            self.add(key, root, is_root=True)
        for number, model in enumerate(models):
            for name, module in model.named_modules():
                self.add(f"model {number} {name}", module)
        self._add_globals("__main__")

    def is_own(self, found: Any) -> bool:
        """Whether its class is the script's. A trainer's package counts as the script, even if it is installed."""
        module = type(found).__module__
        is_trainers = package_of(type(found)) in self._own_packages and not callers.is_framework(module)
        return is_trainers or not callers.is_installed(module)

    def add(self, key: str, found: Any, label: str = "", has_only_numbers: bool = False, is_root: bool = False) -> None:
        kind: type = type(found)
        is_module = isinstance(found, nn.Module)
        if id(found) in self._seen or len(self._owners) > _MOST_OWNERS or _is_bookkeeping(kind):
            return
        self._seen.add(id(found))
        is_inside = id(found) in self._inside
        if is_module:  # FSDP1 keeps views of its weights in attributes
            has_only_numbers |= (is_inside and self._is_sharded) or not self.is_own(found)
        has_only_numbers |= isinstance(found, Dataset | Sampler)
        saves_itself = is_root and not is_module and bool(getattr(found, "state_dict", dict)())
        outside = found if is_module and not is_inside else None
        owner = Owner(
            label or kind.__name__, vars(found), _framework_names(kind), has_only_numbers, saves_itself, outside
        )
        self._put(key, owner)
        for name, child in outside.named_children() if outside is not None else ():
            self.add(f"{key}.{name}", child, f"{owner.label}.{name}")
        for base in kind.__mro__:
            if not callers.is_installed(base.__module__):
                self._add_globals(base.__module__)
                self._add_closures(base)

    def finish(self) -> dict[str, Owner]:
        for key in self._to_search:  # which grows meanwhile
            owner = self._owners[key]
            for name, value in list(owner.space.items()):
                for path, found in containers.leaves(value) if owner.is_the_scripts(name) else ():
                    if self._may_have_state(found):
                        self.add(f"{key}.{name}{path}", found, f"{owner.label}.{name}{path}")
        return self._owners

    def _may_have_state(self, found: Any) -> bool:
        if isinstance(found, nn.Module | Namespace | SimpleNamespace):
            return True
        if isinstance(found, type | ModuleType) or not isinstance(getattr(found, "__dict__", None), dict):
            return False
        if "param_groups" in vars(found) or "optimizer" in vars(found):  # optimizers and schedulers are in the state
            return False
        is_stateful = hasattr(type(found), "load_state_dict") and not callers.is_framework(type(found).__module__)
        return is_stateful or self.is_own(found)

    def _add_globals(self, name: str) -> None:
        if (module := sys.modules.get(name)) and f"module {name}" not in self._owners:
            self._put(f"module {name}", Owner(name, vars(module)))

    def _add_closures(self, kind: type) -> None:
        cells = {
            name: cell
            for function in vars(kind).values()
            if isinstance(function, FunctionType)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            if id(cell) not in self._seen and name != "__class__"
        }
        self._seen.update(map(id, cells.values()))
        if cells:
            self._put(f"closure {kind.__qualname__}", Owner(kind.__qualname__.partition(".")[0], _Cells(cells)))

    def _put(self, key: str, owner: Owner) -> None:
        self._owners[key] = owner
        self._to_search.append(key)


class _Cells(MutableMapping[str, Any]):
    """The variables that a class's methods share with the function that has defined the class."""

    def __init__(self, cells: dict[str, CellType]) -> None:
        self._cells = cells

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:  # it is yet to be assigned
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self._cells[name].cell_contents

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._cells if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@functools.cache
def _is_bookkeeping(kind: type) -> bool:
    """Whether its attributes change with every pass, and are a library's to keep."""
    is_wrapper = kind.__module__.startswith(("torch.distributed", "torch.nn.parallel")) and "FSDP" not in kind.__name__
    return is_wrapper or any(package_of(base) in ("torchmetrics", "deepspeed") for base in kind.__mro__)


@functools.cache
def _framework_names(kind: type) -> frozenset[str]:
    """Returns the attributes that the methods of its base classes in the frameworks assign."""
    bases = [base for base in kind.__mro__ if package_of(base) in callers.FRAMEWORKS]
    return frozenset().union(_MODULE_NAMES if issubclass(kind, nn.Module) else (), *map(_assigned_by, bases))


@functools.cache
def _assigned_by(kind: type) -> set[str]:
    names = set()
    for member in vars(kind).values():
        function = member.fset if isinstance(member, property) else member
        while isinstance(function, FunctionType):
            names |= {step.argval for step in dis.get_instructions(function) if step.opname == "STORE_ATTR"}
            function = getattr(function, "__wrapped__", None)
    return names
