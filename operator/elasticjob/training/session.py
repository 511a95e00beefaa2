"""Takes one training through all its rounds. The decorator and the frameworks' adapters are its callers."""

import atexit
import functools
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from elasticjob.protocol import causes
from elasticjob.protocol.channel import StateReport
from elasticjob.protocol.environment import CHANNEL_VARIABLE
from elasticjob.training import scalers
from elasticjob.training.agent_channel import AgentChannel
from elasticjob.training.errors import Interrupted
from elasticjob.training.groups import group, messages
from elasticjob.training.model_state import trees
from elasticjob.training.model_state.checkpoints import Checkpoints
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.round import Round
from elasticjob.training.steps import StepTracker
from elasticjob.training.sync import handover
from elasticjob.training.sync.comparison import PeriodicComparison

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_REPORT_SECONDS = 1
_SAVE_RETRY_SECONDS = 1
_FINISH_POLL_SECONDS = 0.05
_TERMINATED = 128 + signal.SIGTERM


class Session:
    """Forms each round's group, brings its ranks to the same state, and calls the function that trains."""

    def __init__(
        self, replica: Replica, checkpoints: Checkpoints | None, timeout: timedelta | None, framework: str = ""
    ) -> None:
        self._replica, self._checkpoints, self._timeout = replica, checkpoints, timeout
        self._periodic = self._checkpoints if self._checkpoints and self._checkpoints.is_periodic else None
        self._framework = framework
        self.before_handover: Callable[[], None] = lambda: None  # called in each round, once its group is formed
        self._steps = StepTracker(self._replica, None)
        self._committed_at: float | None = None
        self._agent: AgentChannel | None = None
        self._round: Round | None = None
        self._may_stop = True
        self._held: tuple[int, int] | None = None
        self._report_lock = threading.Lock()
        self._replica.find_objects()

    def run(self, function: Callable[[], Result]) -> Result:
        """Calls the function once in each round, until it returns. It must commit each step."""
        atexit.unregister(_destroy_group)
        atexit.register(_destroy_group)
        path = os.environ.get(CHANNEL_VARIABLE)
        try:
            return self.with_agent(path, function) if path else self.alone(function)
        except BaseException:
            self._save_if_whole()
            raise

    def commit(self, may_stop: bool = True) -> None:
        """Ends a step. If the round is over, this does not return, unless stopping is left to `stop_if_due`."""
        assert self._replica.on_commit
        self._may_stop = may_stop
        self._replica.on_commit()

    def stop_if_due(self) -> None:
        """Leaves the round if it is over. It must follow a commit."""
        if current := self._round:
            current.stop_if_due()

    def commit_stage(self) -> None:
        """Ends a piece of work between two steps, such as an evaluation. All ranks must do so at the same points."""
        self._steps.commit_stage()

    def alone(self, function: Callable[[], Result]) -> Result:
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

            return self._train(function, after_commit)

    def with_agent(self, path: str, function: Callable[[], Result]) -> Result:
        """Trains in each round that the agent gives, until the function returns or the agent says to leave."""
        agent = self._agent = AgentChannel(path, self._replica, self._timeout)
        if self._checkpoints:
            self._checkpoints.on_change = self._report_state
        gc.collect()
        gc.freeze()  # each change of round collects, and torch and the frameworks have very many objects
        collective_error = None
        while current := agent.next_round(collective_error, when_idle=self._save_in_background):
            try:
                result = self._take_part(current, agent, function)
            except Interrupted:
                collective_error = None
            except Exception as error:
                if not (causes.is_communication_error(error) or current.group.may_have_garbage()):
                    raise
                # The operator knows whether a member was lost. If none was, this counts as the job's failure.
                collective_error = None if current.group.aborted.is_set() else causes.traceback_of(error)
            else:
                current.group.keep()
                self._agent = None
                agent.close()
                gc.unfreeze()
                return result
            self._leave_round(current)
        sys.exit(_TERMINATED)

    def _save_if_whole(self) -> None:
        """Saves a checkpoint if this rank is a holder. The process is on its way out, and may be the last one."""
        try:
            self._steps.undo()
            if self._checkpoints and self._replica.holds:
                self._save_in_time(self._checkpoints)
        except Exception as error:  # it must not hide why the process is leaving
            log.warning("Could not save step %d before leaving: %s", self._replica.step, error)

    def _save_in_time(self, checkpoints: Checkpoints) -> None:
        """Keeps trying, because the status now shows the problem, and somebody may mend it within the grace period."""
        deadline, is_suspended = (self._agent.leave_by, self._agent.is_suspended) if self._agent else (0, False)
        while time.monotonic() + _SAVE_RETRY_SECONDS < deadline:
            with suppress(OSError):
                return checkpoints.save(self._replica, is_suspended)
            time.sleep(_SAVE_RETRY_SECONDS)
        return checkpoints.save(self._replica, is_suspended)

    def _take_part(self, current: Round, agent: AgentChannel, function: Callable[[], Result]) -> Result:
        """Forms the round's process group, and trains in it."""
        replica, self._round = self._replica, current
        gpu = trees.devices(trees.tensors(replica.export()).values()).get("cuda")
        current.finish_streams()
        current.group.form(self._timeout, gpu)
        self._steps = StepTracker(replica, current.group, agent.before_update)
        # NCCL can really be aborted, so on a GPU the script keeps the main thread, and its current device and stream.
        resume = functools.partial(self._begin_round, current, agent, function)
        try:
            return resume() if gpu else current.group.use(resume)
        finally:
            self._report(current, agent)

    def _begin_round(self, current: Round, agent: AgentChannel, function: Callable[[], Result]) -> Result:
        """Brings all ranks to the same state, and calls the function."""
        replica, started = self._replica, time.monotonic()
        idle_for = None if self._committed_at is None else started - self._committed_at
        self.before_handover()
        resumed = handover.synchronize(replica, self._checkpoints, current.reported_step, idle_for)
        self._steps.verifier.verify()
        replica.begin(current.number)
        self._note_what_is_held()
        current.training = True

        current.resumed_from, current.steps_lost, report_at = replica.step, resumed.steps_lost, 0.0

        def after_commit() -> None:
            nonlocal report_at
            now = self._committed_at = time.monotonic()
            current.note_commit(now)
            if current.stall_ms is None and resumed.idle_for is not None:
                current.stall_ms = round(1000 * (resumed.idle_for + now - started))
            if now >= report_at:
                report_at = now + _REPORT_SECONDS
                self._report(current, agent)
            if self._may_stop:
                self.stop_if_due()

        self._report(current, agent)
        return self._train(function, after_commit)

    def _report(self, current: Round, agent: AgentChannel) -> None:
        if current.training:
            steps, total = self._replica.step, self._replica.total
            agent.tell(
                "progress",
                round=current.number,
                steps=steps,
                total=total,
                lost=current.steps_lost,
                stall_ms=current.stall_ms,
                framework=self._framework,
                resumed_from=current.resumed_from,
            )

    def _note_what_is_held(self) -> None:
        replica = self._replica
        self._held = (replica.round or 0, replica.step) if replica.holds else None
        self._report_state()

    def _report_state(self) -> None:
        with self._report_lock:  # the writer of checkpoints calls this too
            report = StateReport(
                self._held, differing_parts=tuple(sorted(part[:60] for part in self._replica.differing))
            )
            if saved := self._checkpoints:
                problem = saved.sharing_problem or saved.write_problem
                report = report._replace(saved_step=saved.saved_step, storage_problem=problem)
            if agent := self._agent:
                agent.tell("state", **report._asdict())

    def _train(self, function: Callable[[], Result], after_commit: Callable[[], None]) -> Result:
        """Calls the function, with its optimizers watched and its checkpoints written."""
        replica, steps = self._replica, self._steps
        checkpoints = self._periodic if dist.get_rank() == 0 else None
        if checkpoints and checkpoints.newest_step() is None:
            # A folder that can't be used fails the job before its first step. Later, the status says so instead.
            with suppress(*([OSError] if replica.step else [])):
                checkpoints.save(replica)
        comparison = PeriodicComparison(replica)

        def commit() -> None:
            steps.commit()
            if checkpoints and checkpoints.due:
                checkpoints.save_in_background(replica)
            if comparison.is_due:
                strays = [scaler.get_scale() for scaler in scalers.outside(replica.objects.values())]
                comparison.compare({"a GradScaler that is not in the State": strays})
                self._report_state()
            after_commit()

        with steps.watching(commit):
            result = function()
        if replica.dirty:
            raise RuntimeError(
                "The function returned after optimizer.step() with no state.commit(). Call it each step."
            )
        steps.verifier.verify()
        if checkpoints:
            checkpoints.save(replica)
        self._finish_together()
        return result

    def _finish_together(self) -> None:
        """Waits for all ranks, since one that has returned could no longer help one that is a step behind.

        If a change may be on its way, it waits to learn that too. The next round would lack these ranks' state.
        """
        while any(messages.gather(bool(self._agent and self._agent.may_yet_change()))):
            assert self._round
            self._round.stop_if_due(at_any_commit=True)
            time.sleep(_FINISH_POLL_SECONDS)

    def _leave_round(self, current: Round) -> None:
        """Closes the group, and undoes the step that was broken off."""
        current.group.abort()
        self._steps.discard()
        current.group.close()
        self._steps.undo()
        self._note_what_is_held()

    def _save_in_background(self) -> None:
        """Starts a checkpoint between rounds, because anything may happen to the holders while they wait."""
        if self._periodic and self._replica.holds:
            self._periodic.save_in_background(self._replica)


def _destroy_group() -> None:
    """Closes the group at exit. Not after an error: peers would then report before the rank that is the cause."""
    if not hasattr(sys, "last_value"):
        group.destroy_all()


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
