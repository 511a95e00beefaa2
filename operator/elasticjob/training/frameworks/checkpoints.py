"""Tracks a framework's own checkpoints, so that a job finds its last complete one."""

import functools
import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from elasticjob.training.errors import Torn, UnsupportedScript
from elasticjob.training.frameworks.call_site import CallSite
from elasticjob.training.frameworks.edits import edited_part
from elasticjob.training.frameworks.origin import (
    SHARDED,
    Origin,
    Request,
    cannot_resume,
    changed_variable,
    fingerprint,
    modified,
    recognize,
)
from elasticjob.training.frameworks.patches import do_nothing, replaced
from elasticjob.training.frameworks.script_state import attributes
from elasticjob.training.frameworks.settings import Settings, require_same
from elasticjob.training.groups import messages
from elasticjob.training.model_state import optimizers
from elasticjob.training.model_state.replica import POSITIONS, Replica, Tree
from elasticjob.training.storage.backends import Mounted, Remote, Storage, is_url
from elasticjob.training.storage.checkpoints import VERSION, Checkpoints
from elasticjob.training.storage.folder import Folder, file_name

_OWN_FILE = re.compile(r"\.elasticjob|\.shared-[0-9a-f]{16}.*")
_OWN_FOLDER = re.compile(r"step-(\d+)\.\w+\.d")


class Training(NamedTuple):
    """What the checkpoints need to know of one call of a framework's training."""

    site: CallSite
    length: str  # its limits in steps and in epochs
    weights: str  # the model's `fingerprint` at the call, before the framework has loaded or sharded it
    model: Callable[[], nn.Module]
    best: Callable[[], Iterable[str | None]]  # the paths of its best checkpoints so far, which it may load as it ends
    settings: Callable[[], Settings]  # those that the framework has set up so far

    def request(self, asked: str | os.PathLike[str] | None = None) -> Request:
        """Describes the call. A Lightning module may get its weights only during the setup."""
        weights = self.weights or fingerprint(self.model())
        return Request(os.fspath(asked) if asked else None, *self.site, self.length, weights)


class Pointers(Checkpoints):
    """Writes a small pointer file for each checkpoint that the framework has completed.

    The pointers are in a hidden folder that is named after the job's run id. So a new job with the same output folder
    does what its script says, and is not mistaken for the old one.
    """

    is_periodic = False

    def __init__(self, output: str, training: Training, number: int = 0) -> None:
        """A held job's script may train several times, and each training has a `number` and pointers of its own."""
        super().__init__(Mounted(Path()), interval=0, keep=3)
        self._training, self._number = training, number
        self.settings: Settings = {}  # those that the training has begun with in this process
        self.move_to(output)

    def move_to(self, output: str) -> None:
        """Switches to the output folder that the ranks have agreed on. A script may put a timestamp in its name."""
        self.output, self.shared_folder = output, Path(output).absolute()
        self.shared = self.health.backend = _backend(output)
        self.folder = Folder(self._hidden(self._number))
        self.origin = Origin(self.folder.backend)

    def point(self, step: int, path: str, fields: Tree) -> None:
        """Records that the framework has completely written that checkpoint."""
        with self.health.noting_failure():
            self._write(self._pointer(step, path) | fields)
        self.health.note_saved(step)

    def origins(self) -> list[Origin]:
        """Returns the records of this training and of the later ones in this folder, as far as they have begun."""
        folders = map(self._hidden, itertools.count(self._number))
        return [Origin(folder) for folder in itertools.takewhile(lambda folder: folder.listing(), folders)]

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

    def require_settings_of(self, pointer: Tree) -> None:
        """Raises if that checkpoint was trained with other settings. Only rank 0's are recorded."""
        if rank() == 0:
            edited = edited_part(self._training.site.program, pointer.get("program", {}))
            require_same(self.settings, pointer.get("settings", {}), pointer["path"], edited)

    def forget_after(self, step: int) -> None:
        """Stops pointing to the checkpoints of later steps, because those steps may not have been exact."""
        for saved, name in self.folder.checkpoints():
            if saved > step:
                self.folder.backend.remove(name)

    def whole(self) -> Iterator[Tree]:
        """Yields the pointers whose checkpoints are still there, newest first."""
        is_shared = self._number > 0 or len(self.origins()) > 1  # with a training that may have overwritten them
        for step, name in self.folder.checkpoints():
            with suppress(Torn), self._putting_aside_if_torn(step, name):
                path = (pointer := self._read(name))["path"]
                times = {path: pointer.get("sign"), **pointer.get("needs", {})}
                is_overwritten = is_shared and any(modified(needed) != time for needed, time in times.items())
                if is_url(path) or (Path(path).exists() and not is_overwritten):
                    yield pointer

    def own_location(self, step: int, purpose: str, name: str) -> str:
        """Returns a path for a file of that step. It is deleted once a later step is saved."""
        return f"{self._hidden_location(self._number)}/{file_name(step, f'{purpose}.d')}/{name}"

    def _hidden_location(self, training: int) -> str:
        output = self.output if is_url(self.output) else str(self.shared_folder)
        return _location_in(output, f"/training-{training}" if training else "")

    def _hidden(self, training: int) -> Storage:
        return _backend(self._hidden_location(training))

    def _pointer(self, step: int, path: str) -> Tree:
        needs = {str(best): modified(best) for best in self._training.best() if best}
        settings = {name: setting.value for name, setting in self.settings.items()}
        made_by = {"settings": settings, "program": self._training.site.program}
        return {"step": step, "path": path, "sign": modified(path), "needs": needs, **made_by}

    def _write(self, tree: Tree) -> None:
        super()._write(tree)
        for name in self.folder.backend.listing():
            if (match := _OWN_FOLDER.fullmatch(name)) and int(match[1]) < tree["step"]:
                self.folder.backend.remove(name)


class FrameworkCheckpoints(Pointers, ABC):
    """Saves and loads the state of a job that can be resized, through its framework's own methods."""

    is_sharded = False  # then all ranks take part in each save and each load

    def __init__(self, output: str, sizes: dict[str, int], training: Training) -> None:
        if is_url(output):
            raise UnsupportedScript(f"The checkpoints go to the URL {output}", "Use a folder that all nodes share")
        super().__init__(output, training)
        self._sizes = sizes
        self._model, self._request = training.model(), training.request()
        self.positions: Callable[[], Tree] = dict  # the replica's, as of its last commit
        self.check_state: Callable[[], None] = do_nothing  # it raises if a checkpoint would lack some of the state

    def ask_for(self, path: str | os.PathLike[str] | None) -> None:
        """Records which checkpoint the script asks to resume from."""
        self._request = self._request._replace(path=os.fspath(path) if path else None)

    def note(self, step: int, path: Path) -> None:
        """Points to a complete checkpoint, with the positions of the last commit."""
        self.point(step, str(path.absolute()), self.positions())

    def location_of(self, name: str) -> str:
        """Returns the name unchanged, because `restore` already returns the path of the framework's checkpoint."""
        return name

    def restore(self, replica: Replica, after: int) -> tuple[str, bool] | None:
        if rank() == 0:
            # While a rank holds the state, this process may have loaded as another rank, with other variables.
            request = self._request if after < 0 else self._request._replace(variables={})
            if recognize(request, self.origins()):
                if name := changed_variable(request, self.origin.read()):
                    raise UnsupportedScript(f"The script begins another training, since {name} has changed")
                raise UnsupportedScript("The script trains a second time, and a job is one training", "Use two jobs")
            self.origin.keep(self._request)
        found = self.folder.checkpoints()
        for step, name in messages.gather(found)[0] if self.is_sharded else found:
            with suppress(Torn), self._putting_aside_if_torn(step, name):
                pointer = self._read(name) if step > after else None
                if pointer and (path := Path(pointer["path"])).exists():
                    self.require_settings_of(pointer)
                    replica.begin_change()
                    with optimizers.exact_loading():
                        replica.step = self._load_into_framework(path)
                    replica.positions = {key: pointer[key] for key in POSITIONS if key in pointer}
                    return str(path), True
        if after < 0 and (path_to_load := self.path_to_begin_from(self._request)) != self._request.path:
            self._begin_elsewhere(path_to_load)
        return None

    def own_folder(self, step: int, purpose: str) -> Path:
        """Creates and returns a folder for files of that step. It is deleted once a later step is saved."""
        path = Path(self.own_location(step, purpose, ""))
        path.mkdir(parents=True, exist_ok=True)
        return path

    def wrap(self, loop: dict[str, Any]) -> dict[str, Any]:
        """Returns what is added to a framework's checkpoint: the loop's state, and the settings that it depends on."""
        self.check_state()
        loop = loop | {"numbers": attributes.encode(loop["numbers"])}
        return {"version": VERSION, "settings": self._sizes, "loop": loop}

    def unwrap(self, added: dict[str, Any], path: Path) -> dict[str, Any]:
        """Returns the loop's state from what `wrap` added. Raises if the format version or the settings differ."""
        if added["version"] != VERSION:
            raise ValueError(f"{path} has format version {added['version']}, and this elasticjob reads {VERSION}.")
        if added["settings"] != self._sizes:
            raise UnsupportedScript(
                f"The script has {self._sizes}, but {path} was trained with {added['settings']}. "
                "Samples would be repeated or skipped",
                "Restore those settings",
            )
        return loop_of(added)

    @abstractmethod
    def save_before_restart(self, step: int) -> None:
        """Saves a sharded model in the hidden folder. That checkpoint is deleted once a later step is saved."""

    @abstractmethod
    def _begin_elsewhere(self, path: str | None) -> None:
        """Makes the training begin from that checkpoint, because the script has asked for an incomplete one."""

    @abstractmethod
    def _save_alone(self, step: int, is_suspended: bool) -> Path:
        """Writes a checkpoint without a process group. It goes in the hidden folder, unless the job is suspended."""

    @abstractmethod
    def _load_into_framework(self, path: Path) -> int:
        """Loads a checkpoint and returns its step. Unless the model is sharded, it uses no collective."""

    def _contents(self, replica: Replica, is_suspended: bool) -> Tree:
        path = self._save_alone(replica.step, is_suspended)
        self.origin.note_own(str(path), self._model)
        return self._pointer(replica.step, str(path.absolute())) | self.positions()


def hidden_folder(output: str, suffix: str) -> Storage:
    """Returns a folder of the job's own, beside that of its pointers."""
    return _backend(_location_in(output, suffix))


def hiding_own_files() -> AbstractContextManager[None]:
    """Keeps our files out of `os.listdir`, because many scripts refuse an output folder that is not empty."""
    listdir = os.listdir

    @functools.wraps(listdir)
    def list_without_ours(*arguments: Any, **keywords: Any) -> list[Any]:
        return [name for name in listdir(*arguments, **keywords) if not _OWN_FILE.fullmatch(str(name))]

    return replaced(os, listdir=list_without_ours)


def keep_own_files_off_the_hub() -> None:
    """Keeps the hidden folder out of uploads to the Hugging Face Hub. It has optimizer states and batches of data."""
    from huggingface_hub import utils

    getattr(utils, "DEFAULT_IGNORE_PATTERNS", []).extend([".elasticjob/*", "*/.elasticjob/*"])


def loop_of(added: dict[str, Any]) -> dict[str, Any]:
    """Returns the state of the loop from what `wrap` has added to a checkpoint."""
    return dict(added["loop"]) | {"numbers": attributes.decode(added["loop"]["numbers"])}


def rank() -> int:
    """Returns this process's rank, which is 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def _location_in(output: str, suffix: str) -> str:
    return f"{output.rstrip('/')}/.elasticjob/{os.environ['ELASTICJOB_RUN_ID']}{suffix}"


def _backend(location: str) -> Storage:
    return Remote(location) if is_url(location) else Mounted(Path(location).absolute())
