"""`@elasticjob.run`, the decorator of the function that trains."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import torch.distributed as dist

from elasticjob.protocol.environment import CHANNEL_VARIABLE
from elasticjob.training.model_state.state import State
from elasticjob.training.rounds import Training

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = Callable[Concatenate[State, Arguments], Result]

_has_run = False


@overload
def run(function: Function[Arguments, Result], /) -> Function[Arguments, Result]: ...
@overload
def run(*, timeout: timedelta) -> Callable[[Function[Arguments, Result]], Function[Arguments, Result]]: ...


def run(function: Any = None, /, *, timeout: timedelta | None = None) -> Any:
    """Decorates the function that trains, whose first argument is the `State`.

    It is entered with a process group formed and the state the same on all ranks, and is entered again after each
    change of membership. `timeout` is the process group's.
    """
    if function is None:
        return functools.partial(run, timeout=timeout)

    @functools.wraps(function)
    def train(state: State, *arguments: Any, **keywords: Any) -> Any:
        global _has_run
        if not isinstance(state, State):
            raise TypeError(f"{function.__name__}() takes an elasticjob.State first, not {type(state).__name__}")
        path = os.environ.get(CHANNEL_VARIABLE)
        if state._replica.on_commit or (path and _has_run):
            raise RuntimeError("A job runs one @elasticjob.run function, once. Choose each phase by state.step in it.")
        if dist.is_initialized() and not _has_run:
            raise RuntimeError("@elasticjob.run forms the process group itself. Remove init_process_group().")
        if not _has_run:
            atexit.register(_destroy_group)
        _has_run = True
        training = Training(state, lambda: function(state, *arguments, **keywords), timeout)
        try:
            return training.with_agent(path) if path else training.alone()
        except BaseException:
            training.save_if_whole()
            raise

    return train


def _destroy_group() -> None:
    """Closes the group at exit. Not after an error: peers would then report before the rank that is the cause."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
