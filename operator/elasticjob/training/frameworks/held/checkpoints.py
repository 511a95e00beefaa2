"""Finds and completes a held job's checkpoints, and saves one when the job is told to stop.

A framework's checkpoint lacks each rank's RNG states and buffers, the state of its sampler and the script's own
attributes. So each rank writes a record of those beside it, and a checkpoint is complete only when all ranks have.
"""

import io
import logging
import math
import os
import pickle
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elasticjob.protocol.environment import CHECKPOINT_FOLDER_VARIABLE
from elasticjob.training import exits
from elasticjob.training.compat import thread_locals
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import loading
from elasticjob.training.frameworks.held.resumption import Resumption
from elasticjob.training.frameworks.origin import (
    Origin,
    Request,
    cannot_resume,
    changed_variable,
    modified,
    recognize,
    without_stale_path,
)
from elasticjob.training.frameworks.patches import require
from elasticjob.training.frameworks.ranks import is_first_on_its_node, rank
from elasticjob.training.frameworks.recorded import RecordedCheckpoints, Training
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual import samples
from elasticjob.training.model_state import digests, generators, trees
from elasticjob.training.model_state.replica import Tree
from elasticjob.training.settings import values
from elasticjob.training.storage import archives
from elasticjob.training.storage.backends import is_url
from elasticjob.training.storage.checkpoints import VERSION
from elasticjob.training.storage.folder import file_name
from elasticjob.training.storage.record import Record

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_VOTES = 1
_STALE_CASTS = "the script trains inside torch.autocast, whose cache of the first weights can't be stored"

_trainings = Counter[str]()  # by output folder, how many this process has begun or skipped
_false_starts: dict[str, tuple[Origin, int]] = {}  # likewise, a training that has raised, and that count before it


class Held:
    """Finds and completes checkpoints, and agrees on when to stop, during one call of a framework's training.

    All ranks must call each method at the same points.
    """

    def __init__(self, output: str, training: Training, device: Callable[[], torch.device]) -> None:
        """`device` returns the device whose tensors the script's process group can reduce."""
        self._output, self._training, self._device = output, training, device
        self._keeps_casts, self._is_new = thread_locals.keeps_casts(), False
        self._first_number: int | None = None  # how many trainings the process had counted before `begin`
        self._signalled, self._steps_to_vote, self._last_vote = threading.Event(), 1, (time.monotonic(), 1)
        self._found: Record | None = None  # the checkpoint to resume from
        self.samples: samples.Checksums = {}  # of the training loaders, as this start has first made them
        self.is_stopping = False

    def begin(self, asked: str | os.PathLike[str] | None) -> None:
        """Finds out which of the script's trainings this is. `asked` is the checkpoint that the script names."""
        request, folder = self._training.request(asked), os.path.realpath(self._output)
        if folder in _false_starts:
            origin, count = _false_starts.pop(folder)
            _trainings[folder] = count if origin.forget_unless_saved() else _trainings[folder]
        first = number = _trainings[folder]
        self._checkpoints = self._checkpoints_of(request, first)
        origins = self._checkpoints.origins()
        if rank() == 0:
            number += recognize(request, origins)
            self._is_new = number == first + len(origins)
        (number,) = self._highest(number)
        self._request = without_stale_path(request, origins[: number - first])
        self._follows_another = number > 0 or any(_trainings.values())
        if number != first:
            self._checkpoints = self._downloaded(self._checkpoints.home, number)
        self._first_number, _trainings[folder] = first, number + 1
        # Rank 0 goes first, since its variables are the ones to compare. The others' nodes may not share the folder.
        if rank() == 0:
            self._checkpoints.origin.keep(self._request)
        self._highest(0)
        self._checkpoints.origin.keep(self._request)

    def note_settings(self) -> None:
        """Records the settings that are set up so far. The first value of each counts, so call it before a load."""
        found = self._training.settings()
        if self._follows_another:  # which may have searched for the rates, with another result in each start
            found = values.varying(found, with_sizes=False)
        self._checkpoints.settings = found | self._checkpoints.settings

    def note_samples(self, loaders: Iterable[Any]) -> None:
        """Takes a checksum of each training loader's samples. Call it before anything is restored into them."""
        self.samples = self.samples or samples.of_held(dict(enumerate(loaders)))

    def check_settings(self) -> None:
        """Raises if the checkpoint from `find` has other settings. Call it once the training is set up."""
        self.note_settings()
        if self._found:
            self._checkpoints.require_settings_of(self._found)

    def end(self) -> None:
        """Records that the training has returned, so that a restarted script may skip it."""
        self.finish()
        self._checkpoints.origin.note_end()

    def finish(self) -> None:
        """Waits for the uploads, and gives all nodes the best checkpoints."""
        self._checkpoints.finish(self._output, self._highest)

    @contextmanager
    def forgetting_a_false_start(self) -> Iterator[None]:
        """Forgets a training that raises before it has saved, once the script has caught that and calls another.

        A script may try to resume, or try a batch size. An error that ends the process leaves the record as it is.
        """
        try:
            yield
        except Exception:
            if self._first_number is not None:
                _false_starts[os.path.realpath(self._output)] = self._checkpoints.origin, self._first_number
            raise

    def start_over(self) -> None:
        """Forgets the checkpoints so far, because the framework counts its steps from 0 again."""
        if rank() == 0:
            self._checkpoints.forget_after(-1)

    def find(self) -> Resumption | None:
        """Returns the job's newest complete checkpoint, if all ranks see the same one."""
        if not (found := self._checkpoints.find(0, self._highest)):
            return None
        self._found, step, path = found, found.step, self._checkpoints.location_of(found.path)
        record = self._read(step, f"rank-{rank()}") if "ranks" in found.fields else None
        if record:
            record["script"] |= self._read(step, record["tensors"])
            log.warning("Resuming from %s.", path)
        return Resumption(path, record, found.fields)

    def path_to_begin_from(self) -> str | None:
        """Returns the checkpoint to begin from, if any, when `find` has found none."""
        self._checkpoints.origin.repeat_generators(self._follows_another)
        return self._checkpoints.path_to_begin_from(self._request)

    def path_of_the_first_start(self) -> str | None:
        """Returns the checkpoint to begin from if the job's saves can't be followed, so that any may be its own."""
        asked, origin = self._request.path, self._checkpoints.origin
        origin.repeat_generators(self._follows_another)
        if not (asked and (loading.steps_taken or origin.read())):
            return asked
        first = origin.instead_of(asked)
        if first and loading.steps_taken and (self._is_new or not modified(first)):  # Lightning's "last" is no file
            raise cannot_resume(asked, "it can't tell whether that is what it began from")
        return first

    def before_save(self, path: str | os.PathLike[str]) -> None:
        """Records that the framework is about to write there, so that the script can't resume from it by itself."""
        if is_first_on_its_node():
            self._checkpoints.origin.note_own(os.fspath(path), self._training.model())

    def make_room(self, path: Path) -> None:
        """Does the same for a path that resuming may need, and keeps the newest checkpoint if it is there."""
        if is_first_on_its_node():
            self._checkpoints.make_room(path)
        self._highest(0)

    def location(self, step: int, name: str) -> str:
        """Returns a path for a checkpoint in the hidden folder."""
        return self._checkpoints.own_location(step, "alone", name)

    def note(self, step: int, path: str, state: ScriptState, read_ahead: Any, **fields: Any) -> None:
        """Adds this rank's record to a checkpoint that the framework has written, and marks it complete.

        `read_ahead` has the batches that have been collated, but not yet trained on.
        """
        problem: Exception | str | None = _STALE_CASTS if self._keeps_casts else None
        try:
            script = state.export()
            fields["read_ahead"] = state.pickled(trees.replace(read_ahead, Tensor, _on_its_own))
        except pickle.PicklingError as error:
            script, problem = {"tensors": {}}, error
        large = {"tensors": script.pop("tensors")}
        own = digests.checksum(large["tensors"].values())
        is_shared = self._highest(own if rank() == 0 else 0) == [own]  # as with a frozen reference model
        name = f"tensors-{0 if is_shared else rank()}"
        try:
            record = {"script": script, "generators": generators.read_all(), "tensors": name, **fields}
            record["samples"] = self.samples
            self._write(step, f"rank-{rank()}", record)
            if rank() == 0 or not is_shared:
                self._write(step, name, large)
        except OSError as error:
            problem = error
        if problem:
            log.warning("The job will not resume from %s: %s", path, problem)
        if self._highest(problem is not None) == [0]:
            records = self._checkpoints.own_location(step, "held")
            ranks = dist.get_world_size() if dist.is_initialized() else 1
            self._checkpoints.note(step, [path, records], {"ranks": ranks} if rank() == 0 else None)

    def complete(self) -> None:
        """Starts the checksums and the upload of what `note` has marked complete, if anything."""
        self._checkpoints.complete(self._highest, is_in_parts=True)

    @contextmanager
    def deferring_termination(self) -> Iterator[None]:
        """Defers SIGTERM to the end of a step, inside the block. The script's own handler is still called."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def note_and_pass_on(*arguments: Any) -> None:
            self._signalled.set()
            if callable(before):
                before(*arguments)

        before = signal.signal(signal.SIGTERM, note_and_pass_on)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    def vote(self) -> bool:
        """Returns, after a step, whether any rank has had SIGTERM. The ranks all-reduce that about once a second."""
        self._steps_to_vote -= 1
        if self._steps_to_vote == 0 and not self.is_stopping:
            now, (then, steps) = time.monotonic(), self._last_vote
            wanted = min(2 * steps, math.ceil(steps * _SECONDS_BETWEEN_VOTES / max(now - then, 1e-6)))
            is_signalled, fewest = self._highest(self._signalled.is_set(), -wanted)
            self.is_stopping, self._steps_to_vote, self._last_vote = bool(is_signalled), -fewest, (now, -fewest)
        return self.is_stopping

    def are_in_step(self, *place: int) -> bool:
        """Whether all ranks are at the same place. A framework's checkpoint has only that of rank 0."""
        extremes = self._highest(*place, *(-number for number in place))
        if not (are_alike := extremes[: len(place)] == [-number for number in extremes[len(place) :]]):
            log.warning("The job will not resume from this step, since its ranks are at different places in the data.")
        return are_alike

    def stop(self) -> None:
        """Ends the process, once the checkpoint is complete and uploaded."""
        self.complete()
        if bucket := self._checkpoints.bucket:
            bucket.wait(self._highest)
        self._highest(0)
        sys.exit(exits.TERMINATED)

    def _checkpoints_of(self, request: Request, number: int) -> RecordedCheckpoints:
        """Returns the training's checkpoints. They are in an earlier start's folder if the script names that anew."""
        own, earlier = self._downloaded(self._first_ranks_output(), number), os.environ.get(CHECKPOINT_FOLDER_VARIABLE)
        if number or not earlier or earlier == own.home or self._highest(rank() == 0 and bool(own.origins()))[0]:
            return own
        other = self._downloaded(earlier, 0)
        record = other.origin.read() if rank() == 0 and request.call_site else {}
        is_the_same = (
            bool(record) and record["call_site"] == request.call_site and not changed_variable(request, record)
        )
        return other if self._highest(is_the_same)[0] else own

    def _first_ranks_output(self) -> str:
        """Returns rank 0's output folder, for all ranks' records. Each may have put its own time into that name."""
        own = os.fsencode(self._output if is_url(self._output) else Path(self._output).absolute())
        (length,) = self._highest(len(own) if rank() == 0 else 0)
        first = bytes(self._highest(*(own if rank() == 0 else bytes(length))))
        is_in_reach = first != own and Path(os.fsdecode(first)).parent.is_dir()
        return os.fsdecode(first) if is_in_reach else self._output

    def _downloaded(self, home: str, number: int) -> RecordedCheckpoints:
        checkpoints = RecordedCheckpoints(home, self._training, number)
        checkpoints.download(loading.steps_taken > 0, self._highest)
        return checkpoints

    def _highest(self, *numbers: int) -> list[int]:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return list(map(int, numbers))
        highest = torch.tensor(numbers, dtype=torch.int64, device=self._device())
        dist.all_reduce(highest, dist.ReduceOp.MAX)
        return highest.tolist()

    def _write(self, step: int, name: str, tree: Tree) -> None:
        with self._checkpoints.folder.backend.writing(f"{file_name(step, 'held.d')}/{name}.pt") as file:
            archives.save({"version": VERSION, **trees.copy_to_host(tree)}, file)

    def _read(self, step: int, name: str) -> Tree:
        with self._checkpoints.folder.backend.reading(f"{file_name(step, 'held.d')}/{name}.pt") as file:
            tree: Tree = torch.load(io.BytesIO(file.read()), map_location="cpu", weights_only=True)
        archives.check_version(tree, VERSION, self._checkpoints.own_location(step, "held", name))
        return tree


def lacks(trainer: Any, names: Iterable[str], release: str) -> bool:
    """Whether the framework lacks one of those names, so that nothing can be added to its checkpoints."""
    try:
        require(trainer, names, release)
    except UnsupportedScript as lack:
        log.warning("A restart takes the job back to where it first began. %s", lack)
        return True
    return False


def _on_its_own(_: Any, tensor: Tensor) -> Tensor:
    """Returns a copy, because a batch may be a view of its whole dataset."""
    return tensor.clone()
