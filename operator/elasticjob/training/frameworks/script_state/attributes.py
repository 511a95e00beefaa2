"""Tracks the numbers, strings and containers that a script keeps in attributes, outside any `state_dict`."""

import functools
import operator
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import Enum
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor

from elasticjob.training import callers
from elasticjob.training.frameworks.patches import is_a, package_of, replaced
from elasticjob.training.frameworks.script_state import containers, objects
from elasticjob.training.frameworks.script_state.caches import Caches
from elasticjob.training.frameworks.script_state.containers import Copy, is_number
from elasticjob.training.frameworks.script_state.owners import Found, Owner

Changes = dict[str, dict[str, Any]]  # by the owner's key, and then by the attribute's name

_MISSING = object()


class Attributes:
    """Tracks the attributes that have changed since training began, such as a callback's count of evaluations.

    Unchanged attributes are left alone, since they may rightly differ by rank.
    """

    def __init__(self, found: Found, ignored: Collection[str] = ()) -> None:
        self.owners = owners = found.owners
        self._followed = {key: _Followed(owner, {"training", *ignored}, found.objects) for key, owner in owners.items()}

    def changes(self, with_tensors: bool = False) -> Changes:
        """Returns copies of the changed attributes. Without `with_tensors`, only those made of numbers and strings."""
        found: Changes = {}
        for key, name, value in self._changed():
            if with_tensors or containers.is_plain(value):
                found.setdefault(key, {})[name] = _copy_of(value)
        return found

    def changed_names(self) -> set[tuple[str, str]]:
        return {(key, name) for key, name, _ in self._changed()}

    def unportable(self, also: Collection[tuple[str, str]]) -> Changes:
        """Returns the live values of the changed attributes that `changes` leaves out, and of those in `also`."""
        found: Changes = {}
        changed = [(key, name) for key, name, value in self._changed() if not containers.is_plain(value)]
        changed += [(key, name) for key, own in self._followed.items() for name in own.changed_in_the_middle()]
        for key, name in (*changed, *also):
            if not self.owners[key].saves_itself:
                found.setdefault(key, {})[name] = self.owners[key].space[name]
        return found

    def of_the_data(self) -> dict[str, Any]:
        """Returns a summary of each changed attribute of a dataset, a sampler or a collator, by its label."""
        changed = ((own.owner, name) for own in self._followed.values() if own.owner.is_data for name in own.changed())
        values = {owner.label_of(name): owner.space[name] for owner, name in changed if "epoch" not in name}
        return {label: repr(value) if is_number(value) else id(value) for label, value in values.items()}

    def numbers(self) -> dict[tuple[str, str], Any]:
        """Returns the changed attributes that are Python's numbers, by their owners' keys and their names."""
        return {(key, name): value for key, name, value in self._changed() if type(value) in (bool, int, float)}

    def initial_values(self) -> dict[tuple[int, str], Any]:
        """Returns what the changed attributes were when training began, or `...` if they did not exist.

        The keys are their namespaces' ids and their names.
        """
        changed = ((own, name) for own in self._followed.values() for name in own.changed())
        return {(id(own.owner.space), name): own.initial_value(name) for own, name in changed}

    def backdating(self) -> Callable[["Attributes"], None]:
        """Returns a function that makes the changes so far count for a later tracker too."""
        changed = self._changed()

        def backdate(later: Attributes) -> None:
            by_space = {id(own.owner.space): own for own in later._followed.values()}  # a collator gets another key
            for key, name, _ in changed:
                if own := by_space.get(id(self.owners[key].space)) or later._followed.get(key):
                    own.backdate(self._followed[key], name)

        return backdate

    def restore(self, changes: Changes) -> None:
        """Gives each attribute its value in `changes`, or else the one that it had when training began."""
        for key, followed in self._followed.items():
            followed.restore(changes.get(key, {}))

    def restore_plain(self, changes: Changes) -> None:
        """Does what `restore` does, but only to the attributes that have nothing but numbers and text."""
        others = self.unportable(also=())
        self.restore({key: others.get(key, {}) | changes.get(key, {}) for key in {*others, *changes}})

    def remember(self) -> Callable[[], None]:
        """Returns a function that restores the current values, and removes any attributes added since."""
        changes = self.changes(with_tensors=True)
        # A rank that waits in a collective may refer to a container, as in `logs[name].append(gather(x))`.
        names = self.changed_names() | {(key, name) for key, own in self._followed.items() for name in own.nesting}
        values = ((space := self.owners[key].space, name, space.get(name)) for key, name in names)
        held = [(*found, containers.remember(found[2])) for found in values if isinstance(found[2], containers.KINDS)]

        def put_containers_back() -> None:
            for space, name, value, refill in held:
                space[name] = value
                refill()

        def go_back() -> None:
            put_containers_back()  # or `restore` would write into those of a later state
            for key, name, _ in self._changed():
                if name not in changes.get(key, ()) and name not in self._followed[key].first:
                    del self.owners[key].space[name]
            self.restore(changes)
            put_containers_back()  # since it has copied the lists in lists

        return go_back

    def find_unportable(self, is_thorough: bool, is_carried: Callable[[str, str], bool]) -> str | None:
        """Returns the label of a changed attribute that can't be sent to a new rank, or None."""
        for key, name, value in self._changed():
            if not (self.owners[key].saves_itself or containers.is_plain(value) or is_carried(key, name)):
                return self.label(key, name)
        for key, followed in self._followed.items() if is_thorough else ():
            for name in followed.changed_in_the_middle():
                return self.label(key, name)
        return None

    def label(self, key: str, name: str) -> str:
        """Returns the attribute's name for messages, such as `MyCallback.count`."""
        return self.owners[key].label_of(name)

    @contextmanager
    def standing_still(self) -> Iterator[None]:
        """Looks for changes only once inside the block, in which the script must not run. A commit asks many times."""
        with replaced(self, _changed=self._changed().copy):
            yield

    def _changed(self) -> list[tuple[str, str, Any]]:
        return [(key, name, own.owner.space[name]) for key, own in self._followed.items() for name in own.changed()]


def encode(changes: Changes) -> Changes:
    """Returns the changes as a checkpoint holds them."""

    def encoded(value: Any) -> Any:
        return containers.encode(value.value if isinstance(value, Copy) else value)

    return {key: {name: encoded(value) for name, value in values.items()} for key, values in changes.items()}


def decode(data: Changes) -> Changes:
    """Undoes `encode`. A number stands for itself, as in the checkpoints of every release."""
    return {key: {name: containers.decode(value) for name, value in values.items()} for key, values in data.items()}


class _Followed:
    """One owner's attributes as they were when training began."""

    def __init__(self, owner: Owner, ignored: Collection[str], known: Collection[int]) -> None:
        self._known = known  # the objects that every process has, and that are tracked separately
        ignored = {*ignored, *owner.framework_names} if owner.is_plumbing else ignored
        self.owner, self._ignored, self.first = owner, ignored, dict(owner.space)
        self._caches = Caches(owner.space) if owner.is_data else None
        names = [name for name in self.first if name not in ignored]
        self._containers = {
            name: containers.duplicate(self.first[name])
            for name in names
            if isinstance(self.first[name], containers.KINDS) and owner.is_the_scripts(name)
        }
        self.nesting = [name for name, kept in self._containers.items() if containers.has_containers(kept)]
        scalars = {name: self.first[name] for name in names if isinstance(self.first[name], Tensor)}
        self._scalars = {
            n: (t.clone(), t._version) for n, t in scalars.items() if is_number(t) and not t.is_inference()
        }

    def changed(self) -> list[str]:
        """Returns the names of the changed attributes. It runs for every module at every commit, so it must be fast."""
        space, first, names = self.owner.space, self.first, []
        if len(space) != len(first) or not all(map(operator.is_, space.values(), first.values())):
            rebound = [(name, value) for name, value in space.items() if value is not first.get(name, _MISSING)]
            names = [name for name, value in rebound if name not in self._ignored and self._counts(name, value)]
        for name, kept in self._containers.items():
            if space.get(name) is first[name] and not containers.are_same(first[name], kept):
                names.append(name)
        for name, (_, version) in self._scalars.items():
            if space.get(name) is first[name] and first[name]._version != version:
                names.append(name)
        if self._caches and names:
            needed = self._caches.needed_by([name for name in names if is_number(space[name])], space)
            names += [name for name in needed if name not in names and name not in self._caches.data]
        return names

    def initial_value(self, name: str) -> Any:
        return self._containers.get(name, self.first.get(name, ...))

    def backdate(self, earlier: "_Followed", name: str) -> None:
        for table in ("first", "_containers", "_scalars"):
            own, theirs = getattr(self, table), getattr(earlier, table)
            if name in theirs:
                own[name] = theirs[name]
            else:
                own.pop(name, None)

    def changed_in_the_middle(self) -> Iterator[str]:
        """Yields the names of the long containers with changes that the quick comparison in `changed` misses."""
        for name, kept in self._containers.items():
            live = self.owner.space.get(name)
            if containers.are_same(live, kept) and not containers.are_same(live, kept, is_thorough=True):
                yield name

    def restore(self, values: dict[str, Any]) -> None:
        space = self.owner.space
        for name in self.changed():
            if name in self.first and name not in values:
                if self.owner.saves_itself and not containers.is_plain(space[name]):
                    continue
                space[name] = self.first[name]
                if name in self._containers:
                    containers.restored(space[name], self._containers[name])
                elif self._caches and name in self._caches.empty:
                    space[name].clear()
                elif name in self._scalars:
                    space[name] = self._scalars[name][0].clone()
        for name, value in values.items():
            if isinstance(value, Tensor) and is_number(value):
                space[name] = value.clone()
            else:
                space[name] = containers.restored(space.get(name), value.value if isinstance(value, Copy) else value)

    def _counts(self, name: str, value: Any) -> bool:
        """Whether an attribute that has been assigned to has a new value, of a kind that is state."""
        first = self.first.get(name, _MISSING)
        if self._caches and is_number(value) and self._caches.is_described_by(name, self.owner.space):
            return False
        if is_number(value):  # 0 and 0.0 are equal, but a collective of one does not match the other's
            return isinstance(value, Tensor) or type(value) is not type(first) or bool(value != first)
        if not self.owner.is_the_scripts(name):  # transformers' collators make their generators when first called
            return self.owner.is_data and objects.is_generator(value)
        if isinstance(value, containers.KINDS):
            return not containers.are_same(value, self._containers.get(name, _MISSING))
        if value is None or type(value) is str:
            return not containers.are_same(value, first)
        if id(value) in self._known and (first is _MISSING or first is None):  # as when a callback keeps the model
            return False
        if isinstance(value, FunctionType | MethodType | functools.partial):  # the frameworks and we put some there
            return name != "forward" and first is not _MISSING and value != first
        return (callable(first) and callable(value) and value != first) or _may_be_state(value)


def _may_be_state(value: Any) -> bool:
    """Whether an object may bear on training. A file, a tracker or a progress bar that is opened later does not."""
    kind = type(value)
    if (
        isinstance(value, Enum | Namespace | SimpleNamespace)
        or objects.is_iterator(value)
        or objects.is_generator(value)
    ):
        return True
    is_numerical = package_of(kind) in ("torch", "numpy") and "tensorboard" not in kind.__module__
    is_numerical &= not kind.__module__.startswith(("torch.cuda", "torch.profiler"))
    is_data = package_of(kind) == "datasets" and is_a(value, "Dataset", "IterableDataset")
    return is_numerical or is_data or hasattr(kind, "load_state_dict") or not callers.is_installed(kind.__module__)


def _copy_of(value: Any) -> Any:
    if isinstance(value, containers.KINDS):
        return Copy(value)
    if not is_number(value) or type(value) in (bool, int, float):
        return value
    return value.detach().clone() if isinstance(value, Tensor) else value.item()
