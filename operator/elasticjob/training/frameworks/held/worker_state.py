"""Restores and reports the state of one persistent DataLoader worker, inside that process."""

import pickle
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from elasticjob.training.frameworks.script_state import containers, data_variables, objects, owners
from elasticjob.training.frameworks.script_state.data_variables import Variable
from elasticjob.training.model_state import generators


class WorkerState:
    """Takes the place of a loader's `worker_init_fn`, and calls that too."""

    def __init__(self, loader: Any, pipes: tuple[Connection, ...], changed: dict[str, Any], saved: list[bytes]) -> None:
        """`changed` has the initial values of the variables that the main process has changed so far, by path."""
        self._initialize, self._collate_fn = loader.worker_init_fn, loader.collate_fn
        self._pipes, self._changed, self._saved = pipes, changed, saved

    def __call__(self, number: int) -> None:
        self._info: Any = get_worker_info()
        self._always_saved = set(self._changed)
        if saved := pickle.loads(self._saved[number]) if number < len(self._saved) else None:
            object.__setattr__(self._info, "seed", saved["seed"])
            self._always_saved = set(saved["variables"])
            self._assign(self._changed)  # the undisturbed run's workers began before those changes
        if self._initialize:
            self._initialize(number)
        self._first: dict[int, dict[str, Any]] = {}  # by the holder's id, and then by name
        self._summaries: dict[str, Any] = {}
        for variable in self._variables():
            self._first.setdefault(id(variable.holder), {})[variable.name] = variable.value
            self._summaries[variable.path] = _summary(variable.value)
        if saved:
            self._assign({path: pickle.loads(value) for path, value in saved["variables"].items()})
            generators.write({kind: torch.from_numpy(row) for kind, row in saved["generators"].items()})
        for pipe in self._pipes[:number] + self._pipes[number + 1 :]:
            pipe.close()
        threading.Thread(target=self._serve, args=[self._pipes[number]], daemon=True).start()

    def _variables(self) -> Iterator[Variable]:
        return data_variables.find(self._info.dataset, self._collate_fn)

    def _assign(self, values: dict[str, Any]) -> None:
        data_variables.assign([self._info.dataset, self._collate_fn], values)

    def _serve(self, pipe: Connection) -> None:
        with pipe:  # so that an error here ends the main process's wait
            while pipe.recv_bytes():
                variables = {}
                for variable in filter(self._is_state, self._variables()):
                    with suppress(pickle.PicklingError, AttributeError, TypeError):  # a function or an open file
                        variables[variable.path] = pickle.dumps(variable.value)
                rows = {kind: row.numpy() for kind, row in generators.read_all().items()}
                pipe.send_bytes(pickle.dumps({"seed": self._info.seed, "generators": rows, "variables": variables}))

    def _is_state(self, variable: Variable) -> bool:
        """Whether the variable is a generator, or a number or some data of the script's that has changed."""
        value, first = variable.value, self._first.get(id(variable.holder), {})
        if variable.path in self._always_saved or objects.is_generator(value):
            return True
        if not variable.is_the_scripts or _summary(value) == self._summaries.get(variable.path):
            return False
        if isinstance(value, containers.KINDS) or containers.is_array(value):
            return owners.holds_data(first.get(variable.name))
        is_number = bool(data_variables.numbers_in(value))
        return is_number and not data_variables.names_a_cache(variable.name, variable.space, first)


def _summary(value: Any) -> Any:
    """Returns something that changes when the value is counted up, replaced or shuffled."""
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or value._version
    if containers.is_array(value):
        return id(value), value.flat[:64].tobytes()
    ends = list(map(id, containers.ends(value))) if isinstance(value, containers.KINDS) else None
    return ends, data_variables.numbers_in(value)
