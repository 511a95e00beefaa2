"""The `State` class, through which a script declares and commits its training state."""

import os
from pathlib import Path
from typing import Any

from elasticjob.protocol.environment import CHECKPOINT_URL_VARIABLE
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.storage.backends import Mounted, Remote, is_url
from elasticjob.training.storage.checkpoints import Checkpoints


class State:
    """Everything that training needs in order to resume. It must be the same on every rank, except attached parts.

    Each keyword becomes an attribute. It is an object with `state_dict` and `load_state_dict`, a tensor, a plain value,
    or a list or a dictionary of those. A plain value takes effect at the next `commit()`.

    `checkpoint_dir` is a folder that all nodes share, or an fsspec URL. It defaults to the job's `checkpointUrl`.
    `checkpoint_interval` is in seconds.
    `overwrite_differences_at` is the step of a checkpoint to resume from even though parts differed between ranks then.
    """

    _replica: Replica
    _checkpoints: Checkpoints | None

    def __init__(
        self,
        *,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_interval: float = 300,
        keep_checkpoints: int = 2,
        overwrite_differences_at: int | None = None,
        **parts: Any,
    ) -> None:
        if checkpoint_interval < 0 or keep_checkpoints < 1:
            raise ValueError("checkpoint_interval can't be negative, and keep_checkpoints must be at least 1")
        checkpoints = None
        if checkpoint_dir is None:
            checkpoint_dir = os.environ.get(CHECKPOINT_URL_VARIABLE)
        if checkpoint_dir is not None:
            place = os.fspath(checkpoint_dir)
            backend = Remote(place) if is_url(place) else Mounted(Path(place).absolute())
            checkpoints = Checkpoints(backend, checkpoint_interval, keep_checkpoints)
        vars(self).update(_replica=Replica(), _checkpoints=checkpoints)
        self._replica.overwrite_differences_at = overwrite_differences_at
        for name, part in parts.items():
            setattr(self, name, part)

    @property
    def step(self) -> int:
        """How many steps have been committed."""
        return self._replica.step

    def commit(self) -> None:
        """Ends a step. Call it once for each global batch, after everything that changes the state."""
        if not (loop := self._replica.loop):
            raise RuntimeError("state.commit() was called outside the function that @elasticjob.run decorates")
        loop.commit()

    def attach(self, *, max_lag: int | None = None, **parts: Any) -> None:
        """Adds what the function has built for this round, such as a sharded model, and fills it from the job's state.

        Call it once in each round, on all ranks, before the first step. A lost node costs at most `max_lag` steps.
        By default that is 10, or as many more as keep the copies of the shards to 5% of the time.
        """
        if not ((loop := self._replica.loop) and loop.may_attach):
            raise RuntimeError("Call state.attach() in the function that @elasticjob.run decorates, before its steps.")
        if max_lag is not None and (not isinstance(max_lag, int) or max_lag < 1):
            raise ValueError(f"max_lag must be a positive integer, not {max_lag!r}")
        for name in parts:
            _check_name(name)
        loop.attach(parts, max_lag)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._replica.parts:
            raise AttributeError(f"the State has no {name!r}")
        return self._replica.parts[name]

    def __setattr__(self, name: str, part: Any) -> None:
        _check_name(name)
        self._replica.put(name, part)


def _check_name(name: str) -> None:
    if name.startswith("_") or hasattr(State, name):
        raise AttributeError(f"{name!r} is the State's own; choose another name")
