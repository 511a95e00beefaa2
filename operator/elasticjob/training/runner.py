"""`@elasticjob.run`: enters the script's function once for each round."""

import atexit
import functools
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import torch.distributed as dist

from elasticjob.protocol.environment import CHANNEL_VARIABLE
from elasticjob.training.agent_channel import AgentChannel, Round
from elasticjob.training.errors import Interrupted, is_communication_error
from elasticjob.training.groups import group, messages
from elasticjob.training.model_state import trees
from elasticjob.training.model_state.state import State
from elasticjob.training.steps import StepTracker
from elasticjob.training.sync import handover

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = Callable[Concatenate[State, Arguments], Result]

_REPORT_SECONDS = 1
_TERMINATED = 128 + signal.SIGTERM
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
        training = _Training(state, lambda: function(state, *arguments, **keywords), timeout)
        try:
            return training.with_agent(path) if path else training.alone()
        except BaseException:
            training.save_if_whole()
            raise

    return train


class _Training(Generic[Result]):
    """One call of the decorated function, through all its rounds."""

    def __init__(self, state: State, function: Callable[[], Result], timeout: timedelta | None) -> None:
        self._replica, self._checkpoints = state._replica, state._checkpoints
        self._function, self._timeout = function, timeout
        self._steps = StepTracker(self._replica, None)
        self._committed_at: float | None = None

    def alone(self) -> Result:
        """Trains under plain `python` or stock torchrun, where a change of membership ends the process."""
        if not dist.is_initialized():
            single: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(group.backend(), timeout=self._timeout, **({} if "RANK" in os.environ else single))
        handover.synchronize(self._replica, self._checkpoints, reported_step=0, idle_for=None)
        self._replica.begin(0)
        with _deferred_termination() as terminated:

            def after_commit() -> None:
                if terminated.is_set():
                    sys.exit(_TERMINATED)

            return self._train(after_commit)

    def with_agent(self, path: str) -> Result:
        """Trains in each round that the agent gives, until the function returns or the agent says to leave."""
        agent, collective_error = AgentChannel(path, self._replica), None
        while current := agent.next_round(collective_error, when_idle=self._save_in_background):
            try:
                result = self._take_part(current, agent)
            except Interrupted:
                collective_error = None
            except Exception as error:
                if not is_communication_error(error):
                    raise
                # The operator knows whether a member was lost. If none was, this counts as the job's failure.
                collective_error = None if current.group.aborted.is_set() else traceback.format_exc()
            else:
                current.group.keep()
                agent.close()
                return result
            self._leave_round(current)
        sys.exit(_TERMINATED)

    def save_if_whole(self) -> None:
        """Saves a checkpoint if this rank is a holder. The process is on its way out, and may be the last one."""
        try:
            if self._checkpoints and self._replica.holds:
                self._replica.roll_back()
                self._checkpoints.save(self._replica)
        except Exception as error:  # it must not hide why the process is leaving
            log.warning("Could not save step %d before leaving: %s", self._replica.step, error)

    def _take_part(self, current: Round, agent: AgentChannel) -> Result:
        """Forms the round's process group, and trains in it."""
        replica = self._replica
        self._steps = StepTracker(replica, current.group)
        gpu = trees.devices(trees.tensors(replica.export()).values()).get("cuda")
        current.group.form(self._timeout, gpu)
        # NCCL can really be aborted, so on a GPU the script keeps the main thread, and its current device and stream.
        resume = functools.partial(self._resume, current, agent)
        try:
            return resume() if gpu else current.group.use(resume)
        finally:
            self._report(current, agent)

    def _resume(self, current: Round, agent: AgentChannel) -> Result:
        """Brings all ranks to the same state, and calls the function."""
        replica, started = self._replica, time.monotonic()
        idle_for = None if self._committed_at is None else started - self._committed_at
        resumed = handover.synchronize(replica, self._checkpoints, current.reported_step, idle_for)
        if replica.dirty and self._steps.may_have_garbage():
            raise Interrupted
        replica.begin(current.number)
        current.training = True

        current.steps_lost, report_at = resumed.steps_lost, 0.0

        def after_commit() -> None:
            nonlocal report_at
            now = self._committed_at = time.monotonic()
            if current.stall_ms is None and resumed.idle_for is not None:
                current.stall_ms = round(1000 * (resumed.idle_for + now - started))
            if now >= report_at:
                report_at = now + _REPORT_SECONDS
                self._report(current, agent)
            if current.drain:
                current.drain.stop_here()
            if current.drain or current.group.aborted.is_set():
                raise Interrupted

        self._report(current, agent)
        return self._train(after_commit)

    def _report(self, current: Round, agent: AgentChannel) -> None:
        if current.training:
            steps, total = self._replica.step, self._replica.total
            agent.tell("progress", steps=steps, total=total, lost=current.steps_lost, stall_ms=current.stall_ms)

    def _train(self, after_commit: Callable[[], None]) -> Result:
        """Calls the function, with its optimizers watched and its checkpoints written."""
        replica, steps = self._replica, self._steps
        checkpoints = self._checkpoints if dist.get_rank() == 0 else None
        if checkpoints and checkpoints.newest_step() is None:
            checkpoints.save(replica)  # so that a folder that can't be used is found out now

        def commit() -> None:
            steps.commit()
            if checkpoints and checkpoints.due:
                checkpoints.save_in_background(replica)
            after_commit()

        with steps.watching(commit):
            result = self._function()
        if replica.dirty:
            raise RuntimeError(
                "The function returned after optimizer.step() with no state.commit(). Call it each step."
            )
        if checkpoints:
            checkpoints.save(replica)
        messages.gather(None)  # a rank that has returned could no longer help one that is a step behind
        return result

    def _leave_round(self, current: Round) -> None:
        """Closes the group, and undoes the step that was broken off."""
        current.group.abort()
        if self._steps.may_have_garbled_parameters and current.group.rank != 0:
            self._replica.dirty = True
        self._steps.discard()
        current.group.close()
        self._replica.roll_back()

    def _save_in_background(self) -> None:
        """Starts a checkpoint between rounds, because anything may happen to the holders while they wait."""
        if self._checkpoints and self._replica.holds:
            self._checkpoints.save_in_background(self._replica)


@contextmanager
def _deferred_termination() -> Iterator[threading.Event]:
    """Makes SIGTERM set an event in place of ending the process, unless the script has a handler of its own."""
    terminated = threading.Event()
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield terminated
        return
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        yield terminated
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _destroy_group() -> None:
    """Closes the group at exit. Not after an error: peers would then report before the rank that is the cause."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
