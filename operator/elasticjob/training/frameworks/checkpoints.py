"""Keeps track of a framework's own checkpoints, so that a job finds its last whole one."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from elasticjob.training.errors import Torn, UnsupportedScript
from elasticjob.training.groups import messages
from elasticjob.training.model_state.replica import POSITIONS, Replica, Tree
from elasticjob.training.storage.backends import Mounted, is_url
from elasticjob.training.storage.checkpoints import VERSION, Checkpoints
from elasticjob.training.storage.folder import Folder, file_name

_OWN_FOLDER = re.compile(r"step-(\d+)\.\w+\.d")


class FrameworkCheckpoints(Checkpoints, ABC):
    """The framework writes the checkpoints, and when one is whole, this writes a small file that points to it.

    Those files are in a hidden folder that has the job's identity in its name. So a new job in the same place does
    what its script says, and is not taken for the old one.
    """

    is_periodic = False
    is_sharded = False  # then all ranks take part in each save and each load

    def __init__(self, output: str, settings: dict[str, int]) -> None:
        if is_url(output):
            raise UnsupportedScript(f"The checkpoints go to the URL {output}", "Use a folder that all nodes share")
        super().__init__(Mounted(Path(output)), interval=0, keep=3)
        self._settings = settings
        self.positions: Callable[[], Tree] = dict  # the replica's, as of its last commit
        self.move_to(output)

    def move_to(self, output: str) -> None:
        """Takes on the folder that the ranks have agreed on. A script may have put the time into its name."""
        self.output, self.shared_folder = output, Path(output).absolute()
        self._hidden = self.shared_folder / ".elasticjob" / os.environ["ELASTICJOB_RUN_ID"]
        self.shared = self.health.backend = Mounted(self.shared_folder)
        self.folder = Folder(Mounted(self._hidden))

    def note(self, step: int, path: Path) -> None:
        """Records that the framework has written that checkpoint, and that it is whole."""
        with self.health.noting_failure():
            self._write(self._pointer(step, path))
        self.health.note_saved(step)

    def location_of(self, name: str) -> str:
        """`restore` gives the path of the framework's checkpoint for a name."""
        return name

    def restore(self, replica: Replica, after: int) -> tuple[str, bool] | None:
        found = self.folder.checkpoints()
        for step, name in messages.gather(found)[0] if self.is_sharded else found:
            with suppress(Torn), self._putting_aside_if_torn(step, name):
                pointer = self._read(name) if step > after else None
                if pointer and (path := Path(pointer["path"])).exists():
                    replica.begin_change()
                    replica.step = self._load_into_framework(path)
                    replica.positions = {key: pointer[key] for key in POSITIONS if key in pointer}
                    return str(path), True
        return None

    def own_folder(self, step: int, purpose: str) -> Path:
        """A place for files of that step. It is deleted once a later step is saved."""
        path = self._hidden / file_name(step, f"{purpose}.d")
        path.mkdir(parents=True, exist_ok=True)
        return path

    def wrap(self, loop: dict[str, Any]) -> dict[str, Any]:
        """What is added to a framework's checkpoint: where its loop is, and the settings that give that a meaning."""
        return {"version": VERSION, "settings": self._settings, "loop": loop}

    def unwrap(self, added: dict[str, Any], path: Path) -> dict[str, Any]:
        if added["version"] != VERSION:
            raise ValueError(f"{path} has format version {added['version']}, and this elasticjob reads {VERSION}.")
        if added["settings"] != self._settings:
            raise UnsupportedScript(
                f"The script has {self._settings}, but {path} was trained with {added['settings']}. "
                "Samples would be repeated or skipped",
                "Restore those settings",
            )
        return dict(added["loop"])

    @abstractmethod
    def save_before_restart(self, step: int) -> None:
        """For a sharded model. It goes among the hidden files, and is deleted once a later step is saved."""

    @abstractmethod
    def _save_alone(self, step: int, is_suspended: bool) -> Path:
        """Writes a checkpoint with no process group. Only a suspension's goes among the script's own."""

    @abstractmethod
    def _load_into_framework(self, path: Path) -> int:
        """Loads a checkpoint and returns its step. Unless the model is sharded, it uses no collective."""

    def _contents(self, replica: Replica, is_suspended: bool) -> Tree:
        return self._pointer(replica.step, self._save_alone(replica.step, is_suspended))

    def _pointer(self, step: int, path: Path) -> Tree:
        return {"step": step, "path": str(path.absolute()), **self.positions()}

    def _write(self, tree: Tree) -> None:
        super()._write(tree)
        for path in self._hidden.iterdir():
            if (match := _OWN_FOLDER.fullmatch(path.name)) and int(match[1]) < tree["step"]:
                shutil.rmtree(path, ignore_errors=True)
