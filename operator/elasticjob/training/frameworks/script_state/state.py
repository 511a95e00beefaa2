"""Puts together all that a script keeps besides its model and its optimizer."""

import copy
import io
import pickle
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.frameworks.script_state import attributes, containers, objects, owners
from elasticjob.training.frameworks.script_state.attributes import Attributes, Changes
from elasticjob.training.frameworks.script_state.buffers import UnsavedBuffers
from elasticjob.training.frameworks.script_state.carried import Carried
from elasticjob.training.frameworks.script_state.objects import OutsideObjects
from elasticjob.training.frameworks.script_state.switches import Switches
from elasticjob.training.frameworks.script_state.tensors import OutsideTensors
from elasticjob.training.frameworks.script_state.values import Name, Values

_PICKLED = "pickled"  # among the tensors of an export
_MOST_OWN_BYTES = 1 << 20  # a larger buffer goes among the tensors, of which ranks with the same ones store one copy


class ScriptState:
    """Tracks the script's own state from the moment of construction, which must be just after training has begun."""

    def __init__(
        self,
        roots: Iterable[Any],
        models: list[nn.Module],
        in_the_state: Iterable[Any] = (),
        data: Iterable[Any] = (),
        settings: Iterable[Any] = (),
        ignored: Collection[str] = (),
    ) -> None:
        """`roots` are the objects whose methods the framework calls. The first of `models` is the one that trains.

        `in_the_state` has the optimizers and the like, `data` the loaders, and `settings` the framework's own objects
        whose numbers a script may change.
        """
        self.roots, self._model = owners.by_class(roots), models[0]
        found = self.found = owners.find(self.roots, models, in_the_state, data, settings)
        self.attributes, self.switches = Attributes(found, ignored), Switches(self._model)
        self.tensors, self._objects = OutsideTensors(found.owners, models), OutsideObjects(found)
        self._buffers, self._layout = UnsavedBuffers(self._model), self._read_layout()
        self.carried, self.values = Carried(self.tensors, self.attributes), Values(self._model, self.attributes)
        self.constants_by_rank: set[Name] = set()  # the values that began differently by rank, and have not changed
        self._known = found.objects | {id(p): (f"parameter {n}", p) for n, p in self._model.named_parameters()}
        self._known |= _local_functions(found)

    def find_unportable(self, is_thorough: bool, carries: bool = False) -> str | None:
        """Returns the label of something that training has changed and that a new rank would lack, or None.

        With `carries`, the job's state has `carried` as a part, and what can go there is added to it.
        """
        if is_thorough and self._read_layout() != self._layout:
            return "the model's set of layers"
        return (
            self._objects.find_changed(is_thorough)
            or self.attributes.find_unportable(is_thorough, self.carried.takes if carries else lambda *_: False)
            or self.tensors.find_changed(is_thorough, carries)
            or self._buffers.find_changed(is_thorough)
        )

    def accept_buffers(self) -> None:
        """Counts the buffers' changes from now on."""
        self._buffers = UnsavedBuffers(self._model)

    def backdating(self, now: "ScriptState") -> Callable[["ScriptState"], None]:
        """Returns a function that makes the changes up to `now` count for a later state of the same script too."""
        made = now.found.objects.keys() - self.found.objects.keys()  # which not every process will have
        parts = ("attributes", "tensors", "_objects", "_buffers")
        functions = {name: getattr(self, name).backdating() for name in parts}

        def backdate(later: ScriptState) -> None:
            for name, function in functions.items():
                function(getattr(later, name))
            for number in made & later.found.objects.keys():
                del later.found.objects[number], later._known[number]

        return backdate

    def export(self) -> dict[str, Any]:
        """Returns all that has changed on this rank, for a checkpoint that only the same rank will load.

        It raises `pickle.PicklingError` if something can't be stored.
        """
        if self._read_layout() != self._layout:  # as by pruning
            raise pickle.PicklingError("the model has other layers or parameters than it began with")
        buffers = self._buffers.persistent()
        large = {key: buffers.pop(key).cpu() for key in list(buffers) if buffers[key].nbytes > _MOST_OWN_BYTES}
        tensors = self.tensors.changes() | large | self._buffers.changes()
        others = self.attributes.unportable(self._objects.iterators)
        if (states := self._objects.changes()) or others:
            tensors[_PICKLED] = self.pickled((others, states))
        plain = attributes.encode(self.attributes.changes())
        return {"attributes": plain, "switches": self.switches.read(), "tensors": tensors, "buffers": buffers}

    def restore(self, saved: dict[str, Any]) -> None:
        changes = attributes.decode(saved["attributes"])
        pickled = saved["tensors"].get(_PICKLED)
        others, states = (Changes(), Changes()) if pickled is None else self.unpickled(pickled)
        self.attributes.restore({key: changes.get(key, {}) | others.get(key, {}) for key in {*changes, *others}})
        self.tensors.restore(saved["tensors"])
        self.restore_buffers(saved)
        self._objects.restore(states)
        for owner in self.found.owners.values():
            objects.keep_generator(owner.space)
        if len(saved["switches"]) == len(self.switches.read()):
            self.switches.restore(saved["switches"])

    def restore_buffers(self, saved: dict[str, Any]) -> None:
        """Does the part of `restore` that loading the model's weights would undo."""
        self._buffers.restore(saved["tensors"] | saved.get("buffers", {}))

    def remember(self) -> Callable[[], None]:
        """Returns a function that restores the current state, for work that a resumed job repeats."""
        attributes_back, switches = self.attributes.remember(), self.switches.read()
        tensors, states = copy.deepcopy((self.tensors.changes(), self._objects.changes()))
        new = (value for values in self.attributes.unportable(also=()).values() for value in values.values())
        generators = [(value, objects.state_of(value)) for value in new if objects.is_generator(value)]

        def go_back() -> None:
            attributes_back()
            for generator, state in generators:
                objects.set_state(generator, state)
            self.tensors.restore(tensors)
            self._objects.restore(states)
            self.switches.restore(switches)

        return go_back

    def _read_layout(self) -> list[Any]:
        """Returns each module's class and parameter names. The names are left out under FSDP1, which swaps them."""
        modules = list(self._model.modules())
        is_flattened = any(hasattr(module, "_flat_param") for module in modules)
        return [(type(module), () if is_flattened else sorted(module._parameters)) for module in modules]

    def pickled(self, value: Any) -> Tensor:
        """Pickles a value into a byte tensor. Objects and classes that every process has are stored by name."""
        known, file = self._known, io.BytesIO()

        class Pickler(pickle.Pickler):
            def persistent_id(self, found: Any) -> str | None:
                return known[id(found)][0] if id(found) in known else None

        try:
            Pickler(file).dump(value)
        except Exception as error:  # an object's own __getstate__ may raise anything
            raise pickle.PicklingError(f"the script's state can't be stored: {error}") from error
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()

    def unpickled(self, data: Tensor) -> Any:
        """Undoes `pickled`."""
        known = dict(self._known.values())

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return known[name]

        return Unpickler(io.BytesIO(data.numpy().tobytes())).load()  # both frameworks need NumPy


def _local_functions(found: owners.Found) -> dict[int, tuple[str, Any]]:
    """Names the functions that pickle can't import by the places where they are as training begins."""
    return {
        id(function): (f"function {function.__qualname__} in {key}.{name}{path}", function)
        for key, owner in found.owners.items()
        for name, value in owner.space.items()
        if owner.is_the_scripts(name)
        for path, function in containers.local_functions(value)
    }
