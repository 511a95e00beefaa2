"""Saves and loads the state of a framework's job that can be resized."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from elasticjob.protocol.environment import CHECKPOINT_FOLDER_VARIABLE
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import hidden, ranks
from elasticjob.training.frameworks.origin import changed_variable, recognize
from elasticjob.training.frameworks.patches import do_nothing, replaced
from elasticjob.training.frameworks.ranks import rank
from elasticjob.training.frameworks.recorded import RecordedCheckpoints, Training
from elasticjob.training.frameworks.script_state import attributes
from elasticjob.training.frameworks.script_state.carried import Carried
from elasticjob.training.model_state import optimizers
from elasticjob.training.model_state.replica import POSITIONS, Replica, Tree
from elasticjob.training.storage.backends import is_url
from elasticjob.training.storage.checkpoints import VERSION

log = logging.getLogger(__name__)


class FrameworkCheckpoints(RecordedCheckpoints, ABC):
    """Saves and loads the state through the framework's own methods."""

    is_sharded = False  # then all ranks take part in each save and each load

    def __init__(self, output: str, sizes: dict[str, int], training: Training) -> None:
        if is_url(output):
            raise UnsupportedScript(
                f"The checkpoints go to the URL {output}", "Use a folder, and give the job a checkpointUrl"
            )
        super().__init__(output, training)
        self.output, self._sizes, self._request = output, sizes, training.request()
        self.positions: Callable[[], Tree] = dict  # the replica's, as of its last commit
        self.carried: Carried | None = None
        self.check_state: Callable[[], None] = do_nothing  # it raises if a checkpoint would lack some of the state

    def move_to(self, output: str) -> None:
        """Switches to the output folder that the ranks have agreed on.

        The records stay where the job's status has them, because a script may put the time in that folder's name.
        """
        self.output, earlier = output, os.environ.get(CHECKPOINT_FOLDER_VARIABLE)
        self.set_home(earlier if earlier and (self.bucket or hidden.folder(earlier).listing()) else output)

    def ask_for(self, path: str | os.PathLike[str] | None) -> None:
        """Records which checkpoint the script asks to resume from."""
        self._request = self._request._replace(path=os.fspath(path) if path else None)

    def note_together(self, step: int, path: Path) -> None:
        """Marks a checkpoint whole, with the positions of the last commit. All ranks that have written it call this."""
        self.note(step, [str(path.absolute())], self.positions() if rank() == 0 else None)

    def complete_together(self) -> None:
        self.complete(ranks.in_the_round, is_in_parts=self.is_sharded)

    def save(self, replica: Replica, is_last: bool = False) -> None:
        super().save(replica, is_last)
        if self.bucket:
            self.bucket.wait(ranks.alone)

    def save_last_step(self, replica: Replica) -> None:
        """Makes sure of a checkpoint of the last step, so that a loss during the script's end repeats none."""
        if rank() == 0:
            try:
                super().save(replica)
            except Exception as error:  # the script has not asked for it, and may export its model in another way
                log.warning("Could not save the last step: %r", error)

    def restore(self, replica: Replica, after: int, has_stepped: bool) -> tuple[str, bool] | None:
        highest = ranks.in_the_round if self.is_sharded else ranks.alone
        if after < 0:
            self.download(has_stepped, highest)
        if rank() == 0:
            # While a rank holds the state, this process may have loaded as another rank, with other variables.
            request = self._request if after < 0 else self._request._replace(variables={})
            if recognize(request, self.origins()):
                if name := changed_variable(request, self.origin.read()):
                    raise UnsupportedScript(f"The script begins another training, since {name} has changed")
                raise UnsupportedScript("The script trains a second time, and a job is one training", "Use two jobs")
            self.origin.keep(self._request)
        if record := self.find(after, highest):
            self.require_settings_of(record)
            replica.begin_change()
            with optimizers.exact_loading():
                replica.step = self._load_into_framework(Path(path := self.location_of(record.path)))
            replica.positions = {key: record.fields[key] for key in POSITIONS if key in record.fields}
            return path, True
        if after < 0 and (path_to_load := self.path_to_begin_from(self._request)) != self._request.path:
            self._begin_elsewhere(path_to_load)
        return None

    def wrap(self, loop: dict[str, Any]) -> dict[str, Any]:
        """Returns what is added to a framework's checkpoint: the loop's state, and the settings that it depends on."""
        self.check_state()
        loop = loop | {"numbers": attributes.encode(loop["numbers"])}
        return {"version": VERSION, "settings": self._sizes, "loop": loop}

    def carried_tensors(self) -> dict[str, Any]:
        """Returns the script's tensors that a checkpoint must have too, or {}. `wrap` finds them."""
        saved = self.carried.state_dict() if self.carried else {}
        return saved if any(saved.values()) else {}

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
        """Saves a sharded model in the hidden folder."""

    @abstractmethod
    def _begin_elsewhere(self, path: str | None) -> None:
        """Makes the training begin from that checkpoint, because the script has asked for an incomplete one."""

    @abstractmethod
    def _save_alone(self, step: int, is_last: bool) -> Path:
        """Writes a checkpoint without a process group. It goes in the hidden folder, unless all nodes are leaving."""

    @abstractmethod
    def _load_into_framework(self, path: Path) -> int:
        """Loads a checkpoint and returns its step. Unless the model is sharded, it uses no collective."""

    def _save_replica(self, replica: Replica, is_last: bool) -> None:
        with replaced(self, _saves_alone=True):
            path = self._save_alone(replica.step, is_last)
            self.note(replica.step, [str(path.absolute())], self.positions())
            self.complete()


def loop_of(added: dict[str, Any]) -> dict[str, Any]:
    """Returns the state of the loop from what `wrap` has added to a checkpoint."""
    return dict(added["loop"]) | {"numbers": attributes.decode(added["loop"]["numbers"])}
