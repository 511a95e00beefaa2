"""Restores and reports the state of one persistent DataLoader worker, inside that process."""

import pickle
import threading
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from elasticjob.training.frameworks.script_state import containers, data_variables, objects
from elasticjob.training.frameworks.script_state.caches import Caches
from elasticjob.training.frameworks.script_state.data_variables import Variable
from elasticjob.training.model_state import generators


class WorkerHook:
    """Takes the place of a loader's `worker_init_fn`, and calls that too."""

    def __init__(self, loader: Any, pipes: tuple[Connection, ...], initial: dict[str, Any], saved: list[bytes]) -> None:
        """`initial` has what the variables were before the main process changed them, by path."""
        self._initialize, self._collate_fn = loader.worker_init_fn, loader.collate_fn
        self._pipes, self._initial, self._saved = pipes, initial, saved

    def __call__(self, number: int) -> None:
        self._info = cast(Any, get_worker_info())
        self._always_saved = set(self._initial)
        if saved := pickle.loads(self._saved[number]) if number < len(self._saved) else None:
            object.__setattr__(self._info, "seed", saved.get("seed", self._info.seed))
            self._always_saved = set(saved["variables"])
            self._assign(self._initial)  # the undisturbed run's workers began before those changes
        if self._initialize:
            self._initialize(number)
        self._summaries = {variable.path: _summary(variable.value) for variable in self._variables()}
        self._caches = {key: Caches(own[0].space) for key, own in self._by_holder().items()}
        if saved:
            self._assign({path: pickle.loads(value) for path, value in saved["variables"].items()})
            generators.write({kind: torch.from_numpy(row) for kind, row in saved["generators"].items()})
        for pipe in self._pipes[:number] + self._pipes[number + 1 :]:
            pipe.close()
        threading.Thread(target=self._serve, args=[self._pipes[number]], daemon=True).start()

    def _by_holder(self) -> dict[int, list[Variable]]:
        found: dict[int, list[Variable]] = {}
        for variable in self._variables():
            found.setdefault(id(variable.holder), []).append(variable)
        return found

    def _variables(self) -> Iterator[Variable]:
        return data_variables.find(self._info.dataset, self._collate_fn)

    def _assign(self, values: dict[str, Any]) -> None:
        data_variables.assign([self._info.dataset, self._collate_fn], values)

    def _serve(self, pipe: Connection) -> None:
        with pipe, suppress(EOFError):  # closing it after an error ends the main process's wait
            while pipe.recv_bytes():
                variables = {}
                for variable in self._state():
                    with suppress(Exception):  # a function or shared memory can't be pickled
                        variables[variable.path] = pickle.dumps(variable.value)
                rows = {kind: row.numpy() for kind, row in generators.read_all().items()}
                pipe.send_bytes(pickle.dumps({"seed": self._info.seed, "generators": rows, "variables": variables}))

    def _state(self) -> Iterator[Variable]:
        """Yields the generators, and the script's numbers and data that have changed."""
        for key, variables in self._by_holder().items():
            yield from (v for v in variables if v.path in self._always_saved or objects.is_generator(v.value))
            caches = self._caches.get(key) or Caches({})
            changed = [v for v in variables if v.is_the_scripts and _summary(v.value) != self._summaries.get(v.path)]
            numbers = [v.name for v in changed if "" in data_variables.numbers_in(v.value)]
            numbers = [name for name in numbers if not caches.is_described_by(name, variables[0].space)]
            names = {*numbers, *caches.data, *caches.needed_by(numbers, variables[0].space)}
            yield from (variable for variable in changed if variable.name in names)


def _summary(value: Any) -> Any:
    """Returns something that changes when the value is counted up, replaced or shuffled."""
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or value._version
    if containers.is_array(value):
        return id(value), value.flat[:64].tobytes()
    ends = list(map(id, containers.ends(value))) if isinstance(value, containers.KINDS) else None
    return ends, data_variables.numbers_in(value)
