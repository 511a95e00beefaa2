"""Puts together all that a script keeps besides its model and its optimizer."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from elasticjob.training.frameworks.script_state import attributes, owners
from elasticjob.training.frameworks.script_state.attributes import Attributes
from elasticjob.training.frameworks.script_state.switches import Switches
from elasticjob.training.frameworks.script_state.tensors import OutsideTensors


class ScriptState:
    """The script's own state, from the moment at which this is made. That must be just after training has begun."""

    def __init__(
        self, roots: Iterable[Any], models: list[nn.Module], data: Iterable[Any] = (), ignored: Collection[str] = ()
    ) -> None:
        """`roots` are the objects whose methods the framework calls. The first of `models` is the one that trains."""
        self.roots, self._model = owners.by_class(roots), models[0]
        found = owners.find(self.roots, models, data)
        self.attributes, self.switches = Attributes(found, ignored), Switches(self._model)
        self._tensors, self._layout = OutsideTensors(found, models), self._read_layout()

    def find_unportable(self, is_thorough: bool) -> str | None:
        """Names something that training has changed, and that a node which joins later would lack."""
        if is_thorough and self._read_layout() != self._layout:
            return "the model's set of layers"
        return self.attributes.find_unportable(is_thorough) or self._tensors.find_changed(is_thorough)

    def export(self) -> dict[str, Any]:
        """Returns all that has changed on this rank, for a checkpoint that only the same rank will load."""
        return {
            "attributes": attributes.encode(self.attributes.changes(with_tensors=True)),
            "switches": self.switches.read(),
            "tensors": self._tensors.changes(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.attributes.restore(attributes.decode(saved["attributes"]))
        self._tensors.restore(saved["tensors"])
        if len(saved["switches"]) == len(self.switches.read()):
            self.switches.restore(saved["switches"])

    def _read_layout(self) -> list[nn.Module]:
        return list(self._model.modules())
