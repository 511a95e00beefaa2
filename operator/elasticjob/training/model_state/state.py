"""What a script sees of its state."""

import os
import re
from pathlib import Path
from typing import Any

from elasticjob.training.model_state.checkpoints import Checkpoints
from elasticjob.training.model_state.replica import Replica

_URL = re.compile(r"[A-Za-z][\w+.:-]*:/")  # pathlib leaves only one of its slashes


def is_url(folder: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(folder)))


class State:
    """All that training needs in order to go on. It must be the same on every rank.

    Each keyword becomes an attribute. It is an object with `state_dict` and `load_state_dict`, a tensor, a plain
    value, or a list or a dictionary of those. A plain value takes effect at the next `commit()`.

    `checkpoint_dir` must be shared by all nodes. `checkpoint_interval` is in seconds.
    """

    _replica: Replica
    _checkpoints: Checkpoints | None

    def __init__(
        self,
        *,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_interval: float = 300,
        keep_checkpoints: int = 2,
        **parts: Any,
    ) -> None:
        if checkpoint_interval < 0 or keep_checkpoints < 1:
            raise ValueError("checkpoint_interval can't be negative, and keep_checkpoints must be at least 1")
        checkpoints = None
        if checkpoint_dir is not None:
            if is_url(checkpoint_dir):
                raise ValueError(
                    f"checkpoint_dir is the URL {os.fspath(checkpoint_dir)!r}, and only a folder is supported. "
                    "Mount a volume that all nodes share, and give its path."
                )
            checkpoints = Checkpoints(Path(checkpoint_dir).absolute(), checkpoint_interval, keep_checkpoints)
        vars(self).update(_replica=Replica(), _checkpoints=checkpoints)
        for name, part in parts.items():
            setattr(self, name, part)

    @property
    def step(self) -> int:
        """How many steps have been committed."""
        return self._replica.step

    def commit(self) -> None:
        """Ends a step. Call it once for each global batch, after everything that changes the state."""
        if self._replica.on_commit is None:
            raise RuntimeError("state.commit() was called outside the function that @elasticjob.run decorates")
        self._replica.on_commit()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._replica.parts:
            raise AttributeError(f"the State has no {name!r}")
        return self._replica.parts[name]

    def __setattr__(self, name: str, part: Any) -> None:
        if name.startswith("_") or hasattr(State, name):
            raise AttributeError(f"{name!r} is the State's own; choose another name")
        self._replica.put(name, part)
