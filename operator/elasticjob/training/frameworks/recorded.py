"""Records the checkpoints that a framework writes, and finds the job's newest whole one.

The framework writes where it always does. The records are in the job's hidden folder, because a checkpoint of
Lightning's is a single file that may lie anywhere, and because two jobs may share an output folder.
"""

import itertools
import logging
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from elasticjob.protocol.environment import CHECKPOINT_URL_VARIABLE
from elasticjob.training.errors import Torn
from elasticjob.training.frameworks import hidden
from elasticjob.training.frameworks.bucket import Bucket
from elasticjob.training.frameworks.call_site import CallSite
from elasticjob.training.frameworks.origin import SHARDED, Origin, Request, cannot_resume, fingerprint, modified
from elasticjob.training.frameworks.ranks import Highest, alone, current_round, is_first_on_its_node, rank
from elasticjob.training.model_state.replica import Tree
from elasticjob.training.settings.values import Settings
from elasticjob.training.storage import reports
from elasticjob.training.storage.backends import Mounted, is_url
from elasticjob.training.storage.checkpoints import Checkpoints
from elasticjob.training.storage.folder import Folder, file_name
from elasticjob.training.storage.record import Record, copy, join

log = logging.getLogger(__name__)

_NEEDED_TO_RESUME = ("optimizer", "scheduler", "scaler", "trainer_state", "elasticjob")  # of Trainer's files
_KEEP = 2  # of the checkpoints in the hidden folder
_summer = ThreadPoolExecutor(1, "elasticjob-checksums")


class Training(NamedTuple):
    """What the checkpoints need to know of one call of a framework's training."""

    site: CallSite
    length: str  # its limits in steps and in epochs
    weights: str  # the model's `fingerprint` at the call, before the framework has loaded or sharded it
    model: Callable[[], nn.Module]
    best: Callable[[], Iterable[str | None]]  # the paths of its best checkpoints so far, which it may load as it ends
    settings: Callable[[], Settings]  # those that the framework has set up so far
    more_outputs: Callable[[], Iterable[str]] = list  # the folders that it writes to besides its output folder

    def request(self, asked: str | os.PathLike[str] | None = None) -> Request:
        """Describes the call. A Lightning module may get its weights only during the setup."""
        weights = self.weights or fingerprint(self.model())
        return Request(os.fspath(asked) if asked else None, *self.site, self.length, weights)


class RecordedCheckpoints(Checkpoints):
    """The checkpoints of one training, whether the job is held or not.

    A save calls `make_room`, lets the framework write, calls `note`, runs the script's callbacks, and calls `complete`.
    A start calls `download` and then `find`, and the end of training calls `finish`. All of the ranks that `highest`
    covers must call a method that takes it.
    """

    is_periodic = False

    def __init__(self, home: str, training: Training, number: int = 0) -> None:
        """`home` is the output folder that has the records. A held job's script may train several times in one."""
        super().__init__(Mounted(Path()), interval=0, keep=_KEEP)
        self._training, self._number, self.program = training, number, training.site.program
        self._lock = threading.Lock()  # held while a record is changed, since another thread adds its checksums
        self._written: tuple[int, list[str]] | None = None  # the step and the paths of a save that is not yet completed
        self._is_checked: set[float] = set()  # the records, by their time
        self._saves_alone = False  # for the length of a save that no other rank takes part in
        self.home = ""
        self.set_home(home)

    def set_home(self, home: str) -> None:
        if self.home == (home := home if is_url(home) else str(Path(home).absolute())):
            return
        self.home, self._location = home, hidden.location(home, _suffix(self._number))
        self.shared = self.health.backend = hidden.storage_at(home)
        self.folder = Folder(hidden.storage_at(self._location), self.folder.owner)
        self.origin = Origin(self.folder.backend)
        url = None if is_url(home) else os.environ.get(CHECKPOINT_URL_VARIABLE)
        self.bucket = Bucket(url, home, self.folder, lambda: self.health.interrupt_if_due()) if url else None
        self.must_be_shared = not self.bucket

    def origins(self) -> list[Origin]:
        """Returns the records of this training and of the later ones in this folder, as far as they have begun."""
        folders = (hidden.folder(self.home, _suffix(number)) for number in itertools.count(self._number))
        return [Origin(folder) for folder in itertools.takewhile(lambda folder: folder.listing(), folders)]

    def own_location(self, step: int, purpose: str, name: str = "") -> str:
        """Returns a path for files of that step. They are deleted along with the record that names them."""
        return join(f"{self._location}/{file_name(step, f'{purpose}.d')}", name)

    def location_of(self, name: str) -> str:
        return name if name.startswith("/") or is_url(name) else f"{self._location}/{name}"

    def make_room(self, path: Path) -> None:
        """Prepares for the framework's write to that path, which must not cost the job its newest checkpoint."""
        self.origin.note_own(str(path), self._training.model())
        if rank() == 0 or self._saves_alone:
            for file in self.keep_a_copy(path):
                file.unlink()  # the copy may be another link to it
            with self._lock:
                self.folder.disown(0, str(path))

    def keep_a_copy(self, path: Path) -> list[Path]:
        """Moves the newest checkpoint's record to a copy in the hidden folder if it is that one. Returns its files."""
        if not (record := next(self.folder.whole(), None)) or record.path != str(path):
            return []
        name = f"{file_name(record.step, f'{os.urandom(4).hex()}.d')}/{path.name}"
        files = {inner: Path(join(record.path, inner)) for inner in record.parts[record.path]}
        for inner, file in files.items():
            _link_or_copy(file, Path(self.location_of(join(name, inner))))
        parts = {name if part == record.path else part: found for part, found in record.parts.items()}
        with self._lock:
            self.folder.add(record := replace(record, path=name, parts=parts, fields=record.fields | {"sign": None}))
        self._report(record)
        return list(files.values())

    def note(self, step: int, paths: Sequence[str], fields: Tree | None) -> None:
        """Notes that a checkpoint, which is the first of those paths, is written. `complete` must follow.

        The one rank that passes `fields` for its record marks it whole.
        """
        self._written = step, [path.removeprefix(f"{self._location}/") for path in paths]
        if fields is not None:
            needs = {best: modified(best) for best in self._best()}
            fields = fields | self._fields() | {"needs": needs, "round": current_round()}
            with self.health.noting_failure():
                self._add(step, self._written[1], fields)
                self.folder.prune(step, self._keep)
            self.health.note_saved(step)

    def complete(self, highest: Highest = alone, is_in_parts: bool = False) -> None:
        """Starts the checksums and the upload of what `note` was last given, once the script's callbacks have seen it.

        With `is_in_parts`, other nodes than the first have written files that resuming needs.
        """
        if not (written := self._written):
            return
        self._written, (step, names) = None, written
        # This is a barrier too, since a callback may add to the checkpoint on any rank.
        (is_busy,) = highest(bool(self.bucket and self.bucket.is_busy))
        # Several nodes must leave out the same checkpoints, or none would be whole.
        is_deferred = bool(is_busy and is_in_parts) and os.environ["GROUP_WORLD_SIZE"] != "1"
        if (rank() == 0 or highest is alone) and (record := self._as_it_is_now(step, names)):
            self._report(record)
            if not self.folder.backend.is_remote:
                _summer.submit(self._add_checksums, record)
            if self.bucket:
                self.bucket.upload(record, is_in_parts, self._saves_alone, is_deferred)
        if self.bucket and is_in_parts:
            highest(0)
            if rank() and is_first_on_its_node():
                self.bucket.upload_other_parts(step, names, self._best(), is_deferred)

    def note_weights(self, step: int) -> None:
        """Notes that this rank has written a checkpoint which the job can't resume from, but which may be the best."""
        if self.bucket:
            self.bucket.upload_best(step, self._best())

    def download(self, has_stepped: bool, highest: Highest = alone) -> None:
        """Gives the nodes the job's newest uploaded checkpoint, unless they all have one as new."""
        if self.bucket:
            if not has_stepped and is_first_on_its_node():
                self.bucket.require_access()
            own = self._newest_sound(0, math.inf) if rank() == 0 else self.newest_step() or -1
            self.bucket.download(-highest(-own)[0], highest)

    def find(self, after: int, highest: Highest = alone) -> Record | None:
        """Returns the job's newest checkpoint after that step that is undamaged, and that all ranks see.

        One of step 0 is left out, since it would only override the script's own settings.
        """
        if rank() == 0:
            self._migrate_pointers()
        before = math.inf
        while (step := highest(self._newest_sound(max(after, 0), before) if rank() == 0 else -1)[0]) > 0:
            record = self._record_of(step)
            if highest(not (record and self.folder.is_whole(record))) == [0]:
                if record and rank() == 0:
                    self._report(record)
                return record
            before = step
        return None

    def finish(self, output: str, highest: Highest) -> None:
        """Waits for the uploads as training ends, and gives all nodes the best checkpoints."""
        if self.bucket:
            self.bucket.finish([output, *self._training.more_outputs()], self._best(), highest)

    def path_to_begin_from(self, request: Request) -> str | None:
        """Returns the script's choice of a checkpoint or, if the job has written that, the script's first choice.

        It is for a training that has no complete checkpoint. It raises if the script has loaded trained weights itself.
        """
        origins = self.origins()
        if rank() == 0 and self.origin.read().get("weights") != request.weights:  # under FSDP, only it may load any
            if any(origin.has_saved(request.weights) for origin in origins):
                raise cannot_resume(request.path or "its checkpoint", "the script has already loaded its weights")
            if any(origin.has_saved(SHARDED) for origin in origins):
                why = "the script begins with other weights than at first. It may have loaded those, or have no seed"
                raise cannot_resume(request.path or "its checkpoint", why)
        if request.path and any(origin.has_written(request.path) for origin in origins):
            return self.origin.instead_of(request.path)
        return request.path

    def require_settings_of(self, record: Record) -> None:
        if rank() == 0:  # only its settings are recorded
            super().require_settings_of(record)

    def forget_after(self, step: int) -> None:
        """Deletes the records of later steps, because those steps may not have been exact."""
        with self._lock:
            for record in self.folder.records(step + 1):
                self.folder.remove(record)
        if self.bucket:
            self.bucket.forget_after(step)

    def _best(self) -> list[str]:
        return [str(Path(best).absolute()) for best in self._training.best() if best]

    def _record_of(self, step: int) -> Record | None:
        return next((record for record in self.folder.records(step) if record.step == step), None)

    def _as_it_is_now(self, step: int, names: Sequence[str]) -> Record | None:
        """Returns a checkpoint's record, after any change by the script's callbacks. Some delete the optimizer."""
        if not (record := self._record_of(step)) or record.path != names[0]:
            return None
        found = {name: self.folder.backend.files(name) for name in names}
        gone = record.parts[record.path].keys() - found[record.path].keys()
        if not all(found.values()) or any(name.startswith(_NEEDED_TO_RESUME) for name in gone):
            log.warning("The job will not resume from %s, since the script has deleted files of it.", record.path)
            self._put_aside(record)
            return None
        return record if found == record.parts else self._add(step, names, record.fields)

    def _add(self, step: int, names: Sequence[str], fields: Tree) -> Record:
        parts = {name: self.folder.backend.files(name) for name in names}
        record = Record(
            step, names[0], self.folder.owner, parts, fields | {"sign": modified(self.location_of(names[0]))}
        )
        with self._lock:
            self.folder.add(record)
        return record

    def _add_checksums(self, record: Record) -> None:
        """Reads a checkpoint back, so that training need not wait for that. Until then, only its sizes are checked."""
        backend, parts = self.folder.backend, {name: dict(files) for name, files in record.parts.items()}
        with suppress(OSError):  # the framework has deleted it
            for name, files in parts.items():
                for inner, file in files.items():
                    with backend.reading(join(name, inner)) as opened:
                        files[inner] = file._replace(checksum=copy(opened).checksum)
            with self._lock:
                if (current := self._record_of(record.step)) and (current.time, current.path) == (
                    record.time,
                    record.path,
                ):
                    self.folder.add(replace(record, parts=parts))

    def _newest_sound(self, after: int, before: float) -> int:
        """Returns the step of the newest checkpoint between those whose files are as they were written, or -1."""
        is_shared = self._number > 0 or len(self.origins()) > 1  # with a training that may have overwritten them
        for record in self.folder.records(after + 1):
            times = {self.location_of(record.path): record.fields.get("sign"), **record.fields.get("needs", {})}
            is_overwritten = is_shared and any(time not in (None, modified(path)) for path, time in times.items())
            with suppress(Torn), self._putting_aside_if_torn(record):
                if record.step < before and not (is_overwritten or self._is_deleted(record)):
                    if record.time not in self._is_checked:
                        record.check_contents(self.folder.backend)
                    self._is_checked.add(record.time)
                    return record.step
        return -1

    def _put_aside(self, record: Record) -> None:
        with self._lock:
            self.folder.remove(record)

    def _report(self, record: Record) -> None:
        if not self.bucket:  # which reports what it has uploaded
            reports.checkpoint(record, self.location_of(record.path), self.home)

    def _migrate_pointers(self) -> None:
        """Makes a record of each pointer file, with which release 0.1 has marked a checkpoint whole."""
        for found in self.folder.unrecorded():
            with suppress(Torn):
                pointer = self._read(found)
                name = pointer["path"].removeprefix(f"{self._location}/")
                self._add(found.step, [name], pointer | {"writer": self.folder.owner})
            self.folder.backend.remove(found.path)


def _suffix(training: int) -> str:
    return f"/training-{training}" if training else ""


def _link_or_copy(file: Path, other: Path) -> None:
    other.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, other)
    except OSError:  # a mounted bucket, or another file system
        shutil.copyfile(file, other)
