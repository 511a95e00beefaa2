"""Makes a part of the state from the tensors that the script's hooks change in place, such as a reference model's."""

from typing import Any

from torch import Tensor

from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.frameworks.script_state.attributes import Attributes
from elasticjob.training.frameworks.script_state.tensors import OutsideTensors, sample_of
from elasticjob.training.model_state import digests, trees

_TENSOR = "\0"  # followed by its key, it stands for a tensor inside a container


class Carried:
    """Has the tensors that are known to have changed, and the lists and dictionaries that have changed around them.

    One rank's copy stands for all. So the checks refuse a pass that changes them, and ranks on which they differ.
    """

    def __init__(self, tensors: OutsideTensors, attributes: Attributes) -> None:
        self._tensors, self._attributes = tensors, attributes
        self._containers: set[tuple[str, str]] = set()  # by the owner's key and the attribute's name

    def takes(self, key: str, name: str) -> bool:
        """Adds a changed attribute, if it has only plain values and tensors that every process has. Says if it has."""
        value = self._attributes.owners[key].space[name]
        if is_taken := isinstance(value, containers.KINDS) and containers.is_plain(self._without_tensors(value)):
            self._containers.add((key, name))
        return is_taken

    def state_dict(self) -> dict[str, Any]:
        found = [(key, name, self._attributes.owners[key].space[name]) for key, name in sorted(self._containers)]
        encoded = [(key, name, containers.encode(self._without_tensors(value))) for key, name, value in found]
        return {"tensors": self._tensors.carried(), "containers": encoded}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._tensors.carry(saved["tensors"])
        for key, name, encoded in saved["containers"]:
            value = trees.replace(containers.decode(encoded), str, lambda _, text: self._tensor_for(text))
            space = self._attributes.owners[key].space
            space[name] = containers.restored(space.get(name), value)
            self._containers.add((key, name))

    def summary(self) -> dict[str, str]:
        """Returns a digest of each value, by its label."""
        saved = self.state_dict()
        found = {self._attributes.label(key, name): digests.of(value) for key, name, value in saved["containers"]}
        samples = ((key, sample_of(tensor)) for key, tensor in saved["tensors"].items())
        return found | {self._tensors.label(k): str(digests.checksum([s.cpu()])) for k, s in samples if s is not None}

    def _without_tensors(self, value: Any) -> Any:
        def by_key(_: Any, tensor: Tensor) -> Any:
            key = self._tensors.key_of(tensor)
            return tensor if key is None else _TENSOR + key

        return trees.replace(value, Tensor, by_key)

    def _tensor_for(self, text: str) -> Any:
        return self._tensors.live(text.removeprefix(_TENSOR)) if text.startswith(_TENSOR) else text
