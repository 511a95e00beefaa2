"""`@elasticjob.run`, the decorator of the function that trains."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import torch.distributed as dist

from elasticjob.protocol.environment import CHANNEL_VARIABLE
from elasticjob.training import compat
from elasticjob.training.frameworks import accelerate, loading
from elasticjob.training.session import Session
from elasticjob.training.state import State

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = Callable[Concatenate[State, Arguments], Result]

_has_run = False


@overload
def run(function: Function[Arguments, Result], /) -> Function[Arguments, Result]: ...
@overload
def run(*, timeout: timedelta) -> Callable[[Function[Arguments, Result]], Function[Arguments, Result]]: ...


def run(function: Any = None, /, *, timeout: timedelta | None = None) -> Any:
    """Decorates the training function, whose first argument is the `State`.

    The function is called with a process group formed and the state the same on all ranks, and is called again after
    each change of membership. `timeout` is the process group's timeout.
    """
    if function is None:
        return functools.partial(run, timeout=timeout)

    @functools.wraps(function)
    def train(state: State, *arguments: Any, **keywords: Any) -> Any:
        global _has_run
        if not isinstance(state, State):
            raise TypeError(f"{function.__name__}() takes an elasticjob.State first, not {type(state).__name__}")
        path = os.environ.get(CHANNEL_VARIABLE)
        if state._replica.loop or (path and _has_run):
            raise RuntimeError("A job runs one @elasticjob.run function, once. Choose each phase by state.step in it.")
        if dist.is_initialized() and not _has_run:
            raise RuntimeError("@elasticjob.run forms the process group itself. Remove init_process_group().")
        if problem := compat.problem():
            raise RuntimeError(f"The elasticjob library can't run, because {problem}. Use a release that it supports.")
        _has_run = True
        loading.leave_to_the_library()

        def train_in_round() -> Any:
            accelerate.begin_round(state._replica.objects.values())
            return function(state, *arguments, **keywords)

        return Session(state._replica, state._checkpoints, timeout).run(train_in_round)

    return train
