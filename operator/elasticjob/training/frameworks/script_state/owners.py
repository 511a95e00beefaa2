"""Finds the objects, modules and closures in which a script may keep state."""

import dis
import functools
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterable, MutableMapping
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, Sampler

from elasticjob.training import callers
from elasticjob.training.frameworks.patches import package_of
from elasticjob.training.frameworks.script_state import containers, spaces
from elasticjob.training.frameworks.script_state.caches import Caches

_MOST_OWNERS = 100_000
_PARTS = ("dataset", "datasets", "collate_fn", "data_collator", "sampler")
_REGISTRIES = "transformers.models.auto"
_MODULE_NAMES = frozenset(vars(nn.Module()))


@dataclass
class Owner:
    """One object whose attributes are tracked."""

    label: str  # for messages
    space: MutableMapping[str, Any]
    framework_names: Collection[str] = ()  # attributes that the framework sets; only numbers are tracked there
    has_only_numbers: bool = False  # all its other attributes are caches, or are a library's own
    saves_itself: bool = False  # it has a `state_dict`, which is trusted to have its tensors
    outside_module: nn.Module | None = None  # the object, if it is a module whose weights are not in the state

    is_plumbing: bool = False  # e.g. a strategy subclass: its framework attributes belong to this process
    is_data: bool = False  # it is a dataset, a sampler or a collator
    data_names: Collection[str] = ()  # if so, the attributes that held data from the start, and so aren't caches

    def is_the_scripts(self, name: str) -> bool:
        """Whether the attribute is the script's own, and so is tracked whatever its type."""
        is_followed = name in self.data_names if self.is_data else not self.has_only_numbers
        return is_followed and not (name in self.framework_names or name.startswith("__"))

    def label_of(self, name: str) -> str:
        """Returns the attribute's name for messages, such as `MyCallback.count`."""
        return f"{self.label}.{name}".removeprefix("__main__.")


class Found(NamedTuple):
    """What a search has found."""

    owners: dict[str, Owner]  # by names that are the same in every process
    objects: dict[int, tuple[str, Any]]  # their objects and classes, and those in the state, by id and with such names
    in_the_state: set[int]  # the ids of the optimizers and the like, and of all that they refer to
    names_in_use: set[str]  # that the methods of the script's classes mention


def by_class(objects: Iterable[Any]) -> dict[str, Any]:
    """Names objects by their classes, because a script may give rank 0 more callbacks than the others."""
    seen, named = Counter[str](), {}
    for found in objects:
        seen[kind := type(found).__name__] += 1
        named[f"{kind} {seen[kind]}"] = found
    return named


def find(
    roots: dict[str, Any],
    models: Collection[nn.Module],
    in_the_state: Iterable[Any],
    loaders: Iterable[Any],
    settings: Iterable[Any],
) -> Found:
    """Finds the roots, the models' modules, the loaders' parts and all of the script's objects that those lead to."""
    search, loaders = _Search(roots, models), list(loaders)
    search.leave_out([*in_the_state, *loaders])
    for key, root in roots.items():
        search.add(key, root, is_root=True)
    for number, model in enumerate(models):
        for name, module in model.named_modules():
            search.add(f"model {number} {name}", module)
    for key, part in by_class(_parts_of(loaders)).items():
        if search.is_own(part) or not hasattr(type(part), "__getitem__"):
            search.add(f"data {key}", part, is_data=True)
    for key, found in by_class(filter(None, settings)).items():
        space = found if isinstance(found, dict) else vars(found)
        search.put(f"settings {key}", Owner(key.partition(" ")[0], space, has_only_numbers=True))
    search.add_globals("__main__")
    return search.finish()


def _parts_of(loaders: list[Any]) -> list[Any]:
    """Returns the loaders' datasets, collators and samplers, including nested ones."""
    parts, seen = list(loaders), set(map(id, loaders))
    for part in parts:  # which grows meanwhile
        inner = [found for name in _PARTS for _, found in containers.leaves(getattr(part, name, None))]
        new = [found for found in inner if id(found) not in seen and hasattr(found, "__dict__")]
        parts += [found for found in new if not isinstance(found, FunctionType | MethodType)]
        seen.update(map(id, new))
    return parts[len(loaders) :]


class _Search:
    def __init__(self, roots: dict[str, Any], models: Collection[nn.Module]) -> None:
        self._own_packages = {package_of(kind) for root in roots.values() for kind in type(root).__mro__}
        self._inside = {id(module) for model in models for module in model.modules()}
        self._is_sharded = any(hasattr(module, "_flat_param") for model in models for module in model.modules())
        self._found = Found({}, {}, set(), set())
        self._seen: set[int] = set()
        self._to_search: list[str] = []

    def leave_out(self, in_the_state: list[Any], name: str = "state", depth: int = 2) -> None:
        """Excludes objects that are already in the state, with any optimizers, schedulers and generators they wrap."""
        for key, found in by_class(filter(lambda found: hasattr(found, "__dict__"), in_the_state)).items():
            self._found.in_the_state.add(id(found))
            if not isinstance(found, nn.Module | Dataset):
                self._found.objects.setdefault(id(found), (f"{name} {key}", found))
                inner = [leaf for value in vars(found).values() for _, leaf in containers.leaves(value, depth=1)]
                kinds = ("param_groups", "optimizer", "manual_seed", "batch_sampler")
                kept = [leaf for leaf in inner if depth and any(hasattr(leaf, kind) for kind in kinds)]
                self._found.in_the_state.update(map(id, kept))
                self.leave_out(kept, f"{name} {key}", depth - 1)

    def is_own(self, found: Any) -> bool:
        """Whether its class is the script's. A trainer's package counts as the script, even if it is installed."""
        module = type(found).__module__
        is_trainers = package_of(type(found)) in self._own_packages and not callers.is_framework(module)
        return is_trainers or not callers.is_installed(module)

    def add(self, key: str, found: Any, label: str = "", is_data: bool = False, is_root: bool = False) -> None:
        kind: type = type(found)
        if id(found) in self._seen or len(self._found.owners) > _MOST_OWNERS or _is_bookkeeping(kind):
            return
        self._seen.add(id(found))
        self._found.objects.setdefault(id(found), (key, found))
        self._found.objects.setdefault(id(kind), (f"class {kind.__module__}.{kind.__qualname__}", kind))
        owner = Owner(label or kind.__name__, vars(found), framework_names(kind))
        if isinstance(found, nn.Module):
            is_inside = id(found) in self._inside
            # FSDP1 keeps views of its weights in attributes.
            owner.has_only_numbers = (is_inside and self._is_sharded) or not self.is_own(found)
            owner.outside_module = None if is_inside else found
        elif is_data or isinstance(found, Dataset | Sampler):
            owner.is_data = True
            owner.data_names = Caches(vars(found)).data if self.is_own(found) else ()
        else:
            owner.is_plumbing = not is_root
            owner.saves_itself = is_root and bool(getattr(found, "state_dict", dict)())
        self.put(key, owner)
        for name, child in found.named_children() if owner.outside_module is not None else ():
            self.add(f"{key}.{name}", child, f"{owner.label}.{name}")
        for base in kind.__mro__:
            if id(base) not in self._seen and not callers.is_installed(base.__module__):
                self._seen.add(id(base))
                self.add_globals(base.__module__)
                self._add_closures(base)
                self.put(f"class {base.__qualname__}", Owner(base.__name__, spaces.ClassAttributes(base)))
            if package_of(base) in self._own_packages and not callers.is_framework(base.__module__):
                codes = [member.__code__ for member in vars(base).values() if isinstance(member, FunctionType)]
                self._found.names_in_use.update(name for code in codes for name in (*code.co_names, *code.co_freevars))

    def add_globals(self, name: str) -> None:
        if (module := sys.modules.get(name)) and f"module {name}" not in self._found.owners:
            # Registries such as CONFIG_MAPPING can't be copied, and import every model when they are read.
            lazy = {at for at, value in vars(module).items() if type(value).__module__.startswith(_REGISTRIES)}
            self.put(f"module {name}", Owner(name, vars(module), lazy))

    def put(self, key: str, owner: Owner) -> None:
        self._found.owners[key] = owner
        self._to_search.append(key)

    def finish(self) -> Found:
        for key in self._to_search:  # which grows meanwhile
            owner = self._found.owners[key]
            for name, value in list(owner.space.items()):
                for path, found in containers.leaves(value) if owner.is_the_scripts(name) else ():
                    if self._may_have_state(found):
                        self.add(f"{key}.{name}{path}", found, owner.label_of(name + path))
        return self._found

    def _may_have_state(self, found: Any) -> bool:
        """Whether to track the object's attributes. Other packages' objects are read through their `state_dict`."""
        if isinstance(found, nn.Module | Namespace | SimpleNamespace):
            return True
        if isinstance(found, type | ModuleType | Enum | Optimizer) or id(found) in self._found.in_the_state:
            return False
        return isinstance(getattr(found, "__dict__", None), dict) and self.is_own(found)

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
            self.put(f"closure {kind.__qualname__}", Owner(kind.__qualname__.partition(".")[0], spaces.Cells(cells)))


@functools.cache
def _is_bookkeeping(kind: type) -> bool:
    """Whether its attributes change with every pass, and are a library's to keep."""
    is_wrapper = kind.__module__.startswith(("torch.distributed", "torch.nn.parallel")) and "FSDP" not in kind.__name__
    return is_wrapper or any(package_of(base) in ("torchmetrics", "deepspeed") for base in kind.__mro__)


@functools.cache
def framework_names(kind: type) -> frozenset[str]:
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
