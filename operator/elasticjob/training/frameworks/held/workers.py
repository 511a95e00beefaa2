"""Saves and restores a DataLoader's persistent workers, whose RNG states and counters run on from epoch to epoch.

Other workers need nothing of the kind, because each epoch starts them from a seed that the main process draws.
"""

import multiprocessing
import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, dataloader

from elasticjob.training.frameworks.held import order
from elasticjob.training.frameworks.held.worker_hook import WorkerHook
from elasticjob.training.frameworks.patches import do_nothing, replaced, replaced_in_class
from elasticjob.training.frameworks.script_state import data_variables
from elasticjob.training.frameworks.script_state.attributes import Attributes
from elasticjob.training.frameworks.virtual import rng

States = dict[str, list[Tensor]]  # each worker's pickled state, by its loader's name


class PersistentWorkers:
    """Asks the persistent workers of one training for their states, and starts new ones with saved states."""

    def __init__(self, loaders: Callable[[], dict[str, Any]]) -> None:
        """`loaders` returns those that exist so far, by names that are the same in every start of the script."""
        self._loaders = loaders
        self._pending: States = {}  # of the loaders that have not started since the job resumed
        self._resumed: dict[str, Any] = {}  # the loaders that existed then; a later one starts afresh
        self._pipes = weakref.WeakKeyDictionary[Any, list[Connection]]()  # by a loader's iterator
        self.attributes: Attributes | None = None  # once training has begun

    def installed(self) -> AbstractContextManager[None]:
        start = DataLoader._get_iterator

        def get_iterator(loader: Any) -> Any:
            return self._start(start, loader) if loader.persistent_workers and loader.num_workers else start(loader)

        return replaced_in_class(DataLoader, _get_iterator=get_iterator)

    def read(self, prefix: str) -> States:
        """Returns the states for the loaders whose names begin so. Those must be between two epochs."""
        replaced_since = {
            name for name, loader in self._loaders().items() if self._resumed.get(name, loader) is not loader
        }
        waiting = self._pending.keys() - replaced_since
        states = {name: self._pending[name] for name in waiting if name.startswith(prefix)}
        for name, loader in self._running(prefix):
            _finish_prefetching(loader._iterator)
            states[name] = list(map(_ask, self._pipes[loader._iterator]))
        return states

    def restore(self, saved: States, prefix: str = "") -> None:
        """Stops the workers of the loaders whose names begin so. Their next ones begin with the saved states."""
        for _, loader in self._running(prefix):
            loader._iterator._shutdown_workers()
            loader._iterator = None
        self._pending, self._resumed = dict(saved), self._loaders()

    def _running(self, prefix: str) -> Iterator[tuple[str, Any]]:
        loaders = ((name, loader) for name, loader in self._loaders().items() if name.startswith(prefix))
        return ((name, loader) for name, loader in loaders if getattr(loader, "_iterator", None) in self._pipes)

    def _start(self, start: Callable[[Any], Any], loader: Any) -> Any:
        name = next((name for name, found in (self._loaders() | self._resumed).items() if found is loader), "")
        saved = self._pending.pop(name, [])
        initial = self.attributes.initial_values() if self.attributes else {}
        variables = data_variables.find(loader.dataset, loader.collate_fn) if initial else ()
        changed = {v.path: initial[key] for v in variables if (key := (id(v.space), v.name)) in initial}
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(loader.num_workers)), strict=True)
        worker = WorkerHook(loader, theirs, changed, [state.numpy().tobytes() for state in saved])
        kind, before = dataloader._MultiProcessingDataLoaderIter, order.read_order([loader])
        reset = kind._reset

        def begin_epoch(*arguments: Any, **keywords: Any) -> None:
            if saved:  # the undisturbed run has drawn its workers' seed in an earlier epoch
                order.restore_order([loader], before)
            reset(*arguments, **keywords)

        with replaced(loader, worker_init_fn=worker), replaced_in_class(kind, _reset=begin_epoch):
            iterator = start(loader)
        for pipe in theirs:
            pipe.close()
        self._pipes[iterator] = list(ours)
        return iterator


def states_from(training: str, workers: list[rng.States], evaluations: Iterable[str]) -> States:
    """Converts what a virtual rank knows: its training's RNG states, and which evaluations' workers have started."""

    def state(own: rng.States) -> Tensor:
        rows = {kind: row.numpy() for kind, row in rng.as_rows(own).items()}
        return _as_tensor(pickle.dumps({"generators": rows, "variables": {}}))

    states = {name: [state({})] for name in evaluations}
    return states | ({training: list(map(state, workers))} if workers else {})


def _finish_prefetching(iterator: Any) -> None:
    """Waits for the batches that were ordered for an epoch that has been cut short.

    They are dropped, with any errors that they have, as the next epoch would drop them.
    """
    with replaced(iterator, _try_put_index=do_nothing, _process_data=do_nothing), suppress(StopIteration):
        while True:
            iterator._next_data()


def _ask(pipe: Connection) -> Tensor:
    pipe.send_bytes(b"?")
    return _as_tensor(pipe.recv_bytes())


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
