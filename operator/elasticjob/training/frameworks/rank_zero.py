"""Keeps one log and one tracker's run, whichever node is rank 0.

The frameworks' own loggers can start late, in a process that has become rank 0. What a script sets up only on its
rank 0 can't, so that node then loads the script again.
"""

import inspect
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from elasticjob.training import callers
from elasticjob.training.errors import RankZeroMoved
from elasticjob.training.frameworks import loading, ranks, trackers
from elasticjob.training.frameworks.checkpoints import FrameworkCheckpoints
from elasticjob.training.frameworks.trackers import Runs
from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests

_OUTPUT = "output-folder"  # in the agent's folder
_SET_UP = "set-up"  # among the runs: a digest of what the script has set up as rank 0


def earlier_output() -> str | None:
    """Returns the output folder that this pod's script had before a restart. It may put the time into a new name."""
    file = loading.private_folder() / _OUTPUT
    return os.fsdecode(file.read_bytes()) if file.exists() else None


class RankZero:
    """What the processes of one training know of its rank 0. Create it before the framework's setup."""

    def __init__(self, runs_of_loggers: Callable[[], Runs], start_loggers: Callable[[Runs], None]) -> None:
        self._runs_of_loggers, self._start_loggers = runs_of_loggers, start_loggers
        self._is_first = os.environ["RANK"] == "0"  # its loggers have started
        self._opened_by_the_script = trackers.active()
        self._runs = trackers.recorded()

    def note_set_up(self, owners: Iterable[Any]) -> None:
        """Takes note of the callbacks and loggers, once they have seen the training begin."""
        self._set_up = digests.of([sorted(self._opened_by_the_script), sorted(map(outline, owners))])
        self._open = trackers.active()
        self._runs |= (
            trackers.to_pass_on(self._opened_by_the_script) | {_SET_UP: self._set_up} if self._is_first else {}
        )

    def begin_round(self, checkpoints: FrameworkCheckpoints) -> None:
        """Lets this round's rank 0 go on with the logs. It is a collective."""
        runs = self._runs or trackers.recorded(checkpoints.home)
        if self._is_first:
            runs = runs | trackers.to_pass_on(self._opened_by_the_script) | self._runs_of_loggers()
        rows = messages.gather([self._is_first, runs, self._set_up])
        self._runs = max(rows, key=lambda row: (row[0], bool(row[1])))[1]
        if ranks.is_first_on_its_node():
            trackers.record(self._runs, checkpoints.home if dist.get_rank() == 0 else None)
            (loading.private_folder() / _OUTPUT).write_bytes(os.fsencode(checkpoints.output))
        is_alike = rows[0][2] == self._runs.get(_SET_UP)
        if os.environ["GROUP_RANK"] == "0" and not (loading.loaded_as_first_node or is_alike):
            raise RankZeroMoved("Rank 0 has moved. The script starts again there, since it sets rank 0 up differently.")
        if dist.get_rank() == 0:
            trackers.resume(self._runs | self._open)  # MLflow's run is open only in the thread that has opened it
            if not self._is_first:
                self._is_first = True
                self._start_loggers(self._runs)

    def end_training(self) -> None:
        """Restarts a node that may have kept another rank in a variable, and would not save the model."""
        if loading.loaded_as_first_node != (os.environ["GROUP_RANK"] == "0"):
            raise RankZeroMoved("Training is over. The script starts again to run its end, since rank 0 has moved.")


def outline(owner: Any) -> list[str]:
    """Returns an object's class and, unless that is a framework's, the types of its attributes and its variables.

    They differ on rank 0 if only that has opened a file, or if a method tests a rank that the script has kept.
    """
    own_classes = [kind for kind in type(owner).__mro__ if callers.is_the_scripts(kind)]
    values = {} if callers.is_framework(type(owner).__module__) else dict(vars(owner))
    for method in (found for kind in own_classes for found in vars(kind).values() if inspect.isfunction(found)):
        with suppress(TypeError, ValueError):  # it wraps no function, or uses a variable that is not yet set
            used = inspect.getclosurevars(inspect.unwrap(method))
            values |= {f"{method.__name__} {name}": value for name, value in {**used.globals, **used.nonlocals}.items()}
    kinds = (f"{name} {bool(v) if isinstance(v, int) else type(v).__name__}" for name, v in values.items())
    return [type(owner).__name__, *sorted(kinds)]
