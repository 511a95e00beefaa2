"""Runs one training through all its rounds, for `@elasticjob.run` and for the frameworks' adapters."""

import atexit
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from elasticjob.protocol import causes
from elasticjob.protocol.channel import Fault, StateReport
from elasticjob.protocol.environment import CHANNEL_VARIABLE
from elasticjob.protocol.records import MAX_NAMES
from elasticjob.training import exits, scalers
from elasticjob.training.agent_channel import AgentChannel
from elasticjob.training.commits import Commits, Listener
from elasticjob.training.errors import Interrupted, StartAgain, WrongNumbers
from elasticjob.training.finite import FiniteGradients
from elasticjob.training.groups import group, messages
from elasticjob.training.groups.exchange import Exchange, Stop
from elasticjob.training.groups.scope import Phase
from elasticjob.training.model_state import trees
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.round import Round
from elasticjob.training.shards.manager import ShardManager
from elasticjob.training.steps import StepTracker
from elasticjob.training.storage.checkpoints import Checkpoints
from elasticjob.training.sync import handover
from elasticjob.training.sync.comparison import Comparison, StateDiffers
from elasticjob.training.sync.drift import Drift
from elasticjob.training.sync.randomness import Randomness, RngStates

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_REPORT_SECONDS = 1
_FINISH_POLL_SECONDS = 0.05


class Session:
    """Forms each round's group, brings its ranks to the same state, and calls the function that trains."""

    def __init__(
        self, replica: Replica, checkpoints: Checkpoints | None, timeout: timedelta | None, framework: str = ""
    ) -> None:
        self._replica, self._checkpoints, self._timeout = replica, checkpoints, timeout
        self._periodic = self._checkpoints if self._checkpoints and self._checkpoints.is_periodic else None
        self._framework = framework
        self.before_handover: Callable[[], None] = lambda: None  # called in each round, once its group is formed
        self.accumulation: Callable[[], int | None] = lambda: None  # of a framework, for the status
        self.rng_states: Callable[[Replica], RngStates] = Randomness
        self._steps = StepTracker(self._replica, None)
        self._shards = ShardManager(replica, checkpoints)
        self._drift = Drift(replica)
        self._commits: Commits | None = None
        self._exchange = Exchange(lambda: Stop.NO)
        self._committed_at: float | None = None
        self._agent: AgentChannel | None = None
        self._round: Round | None = None
        self._may_stop = True
        self._held: tuple[int, int] | None = None
        self._report_lock = threading.Lock()
        self._replica.find_objects()
        if not framework:  # an adapter keeps the flags in its loop state, which goes into the framework's checkpoints
            self._replica.follow_flags()

    def run(self, function: Callable[[], Result]) -> Result:
        """Calls the function once in each round, until it returns. It must commit each step."""
        atexit.unregister(exits.destroy_group)
        atexit.register(exits.destroy_group)
        path = os.environ.get(CHANNEL_VARIABLE)
        if self._periodic:
            self._periodic.note_settings(self._replica)
        try:
            return self.with_agent(path, function) if path else self.alone(function)
        except BaseException:
            self._save_before_exit()
            raise
        finally:
            if self._periodic:
                self._periodic.lease.release()

    def commit(self, may_stop: bool = True) -> None:
        """Commits a step. If the round is over, raises `Interrupted`, unless `may_stop` is false."""
        assert self._commits
        self._may_stop = may_stop
        self._commits.commit()

    def stop_if_due(self) -> None:
        """Raises `Interrupted` if the round is over. Call it only right after a commit."""
        if current := self._round:
            current.stop_if_due(self._exchange.is_stop_agreed)

    def commit_stage(self) -> None:
        """Commits work between two steps, such as an evaluation. All ranks must call it at the same points."""
        assert self._commits
        self._commits.commit_stage()

    def check_drift(self) -> None:
        assert self._commits
        self._commits.check_drift()

    def alone(self, function: Callable[[], Result]) -> Result:
        """Trains under plain `python` or stock torchrun, where a change of membership ends the process."""
        if not dist.is_initialized():
            single: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(group.backend(), timeout=self._timeout, **({} if "RANK" in os.environ else single))
        with exits.deferred_termination() as terminated:

            def after_commit() -> None:
                if self._exchange.is_stop_agreed:
                    sys.exit(exits.TERMINATED)

            def attempt() -> Result:
                self._synchronize(0, None)
                self._replica.begin(0)
                return self._train(function, after_commit, lambda: Stop.NOW if terminated.is_set() else Stop.NO)

            return self._until_all_have_the_state(attempt)

    def with_agent(self, path: str, function: Callable[[], Result]) -> Result:
        """Trains in each round that the agent gives, until the function returns or the agent says to leave."""
        agent = self._agent = AgentChannel(path, self._replica, self._timeout)
        if self._checkpoints:
            self._checkpoints.health.on_change = self._report_state
        gc.collect()
        gc.freeze()  # each change of round runs the collector, which is slow over torch's many objects
        fault = None
        while current := agent.next_round(fault, when_idle=self._save_in_background):
            try:
                result = self._take_part(current, agent, function)
            except WrongNumbers as error:
                pods = tuple(dict.fromkeys(error.sources.values()))[:MAX_NAMES]
                fault = Fault(str(error), error.cause, min(error.sources, default=None), error.step, pods)
            except Interrupted:
                fault = _of_a_collective(current.group.nccl_error)
            except Exception as error:
                if not (causes.is_communication_error(error) or current.group.may_have_garbage()):
                    raise
                # The operator knows whether a member was lost. If none was, this counts as the job's failure.
                # In a drain, a peer may close the connections just before this rank has heard that all have arrived.
                if current.draining and not current.group.scope.is_stopping:
                    log.warning("A collective failed as the round was stopping: %s", error)
                is_expected = current.group.scope.is_stopping or current.draining
                fault = _of_a_collective(current.group.nccl_error if is_expected else causes.traceback_of(error))
            else:
                current.group.finish()
                self._agent = None
                agent.close()
                gc.unfreeze()
                return result
            self._leave_round(current)
            is_traced = fault and (fault.cause, fault.step) == (causes.NOT_FINITE, current.traced_step)
            if is_traced and current.group.rank == 0 and not self._replica.is_sharded:
                self._save_last_finite_step()
        sys.exit(exits.TERMINATED)

    def _save_before_exit(self, is_together: bool = False) -> None:
        try:
            self._steps.undo()
            leave = self._agent.leave if self._agent else None
            exits.save(self._replica, self._shards, self._checkpoints, leave, is_together)
        except Exception as error:  # it must not hide why the process is leaving
            log.warning("Could not save step %d before leaving: %s", self._replica.step, error)

    def _save_last_finite_step(self) -> None:
        """Saves before the operator can fail the job, so that its status names that checkpoint."""
        if self._checkpoints and self._replica.holds:
            try:
                self._checkpoints.save(self._replica)
            except Exception as error:  # the search can go on without it
                log.warning("Could not save step %d: %s", self._replica.step, error)

    def _take_part(self, current: Round, agent: AgentChannel, function: Callable[[], Result]) -> Result:
        """Forms the round's process group, and trains in it."""
        self._round = current
        current.group.form(self._timeout, _gpu_of(self._replica))
        self._shards.begin_round(current.group)
        if self._checkpoints:
            self._checkpoints.health.interrupt_if_due = current.group.interrupt_if_aborted

        def resume() -> Result:
            return self._until_all_have_the_state(lambda: self._begin_round(current, agent, function))

        try:
            return current.group.use(resume)
        finally:
            self._report(current, agent)

    def _until_all_have_the_state(self, attempt: Callable[[], Result]) -> Result:
        while True:
            with suppress(StartAgain):
                return attempt()
            self._steps.discard()
            self._shards.end_round()

    def _begin_round(self, current: Round, agent: AgentChannel, function: Callable[[], Result]) -> Result:
        """Brings all ranks to the same state, and calls the function."""
        replica, started = self._replica, time.monotonic()
        finite = FiniteGradients(replica, current.traced_step, current.skipped_steps)
        self._steps = StepTracker(replica, current.group, finite)
        idle_for = None if self._committed_at is None else started - self._committed_at
        self.before_handover()
        self._drift.check(only="if copied")
        reached = max(current.reported_step, current.resumed_from + current.steps_lost)
        resumed = self._synchronize(reached, idle_for)
        self._steps.verifier.verify()
        replica.begin(current.number)
        self._note_what_is_held()
        current.group.scope.enter(Phase.TRAINING)

        current.resumed_from, current.steps_lost, report_at = replica.step, resumed.steps_lost, 0.0

        def after_commit() -> None:
            nonlocal report_at
            now = self._committed_at = time.monotonic()
            if current.stall_ms is None and resumed.idle_for is not None:
                current.stall_ms = round(1000 * (resumed.idle_for + now - started))
            if now >= report_at:
                report_at = now + _REPORT_SECONDS
                self._report(current, agent)
            if self._may_stop:
                self.stop_if_due()

        self._report(current, agent)
        return self._train(function, after_commit, current.wants_stop)

    def _synchronize(self, reached: int, idle_for: float | None) -> handover.HandoverCost:
        """Gives all ranks the same state. On `StateDiffers`, all save before any raises, as the job fails at once."""
        try:
            return handover.synchronize(self._replica, self._checkpoints, reached, idle_for, self._shards)
        except StateDiffers:
            self._report_state()
            self._save_before_exit(is_together=True)
            with suppress(Exception, Interrupted):
                messages.gather(None)
            raise

    def _report(self, current: Round, agent: AgentChannel) -> None:
        if current.group.scope.has_trained:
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
                accumulation=self.accumulation(),
            )

    def _note_what_is_held(self) -> None:
        replica = self._replica
        self._held = (replica.round or 0, replica.step) if replica.holds else None
        self._report_state()

    def _report_state(self) -> None:
        with self._report_lock:  # the writer of checkpoints calls this too
            held = self._shards.held if self._replica.is_sharded else self._held
            report = StateReport(held, differing_parts=tuple(sorted(part[:60] for part in self._replica.differing)))
            report = report._replace(is_sharded=self._replica.is_sharded)
            if saved := self._checkpoints:
                report = report._replace(saved_step=saved.health.saved_step, storage_problem=saved.health.problem)
            if agent := self._agent:
                agent.tell("state", **report._asdict())

    def _train(
        self, function: Callable[[], Result], after_commit: Callable[[], None], wants_stop: Callable[[], Stop]
    ) -> Result:
        # Under a framework, the script's own state is in a part that may differ, so rarer comparisons are enough.
        comparison = Comparison(
            self._replica, not self._framework, self._stray_scales, self._drift if self._agent else None
        )
        self._exchange = Exchange(wants_stop)
        listener = Listener(after_commit, self._report_state, self._exchange)
        self._commits = Commits(
            self._replica, self._steps, self._shards, self._periodic, comparison, listener, self.rng_states
        )
        result = self._commits.train(function)
        self._finish_together()
        self._shards.close()
        return result

    def _stray_scales(self) -> dict[str, list[float]]:
        strays = scalers.outside(self._replica.objects.values())
        return {"a GradScaler that is not in the State": [scaler.get_scale() for scaler in strays]}

    def _finish_together(self) -> None:
        """Waits for all ranks to finish, since one that has returned could not send its state to one that is behind.

        It also waits until no change of round is pending, because the next round would lack these ranks' state.
        """
        while any(messages.gather(bool(self._agent and self._agent.may_yet_change()))):
            self._exchange.run()
            self.stop_if_due()
            time.sleep(_FINISH_POLL_SECONDS)

    def _leave_round(self, current: Round) -> None:
        """Closes the process group, and rolls back the interrupted step."""
        current.group.abort()
        self._steps.discard()
        current.group.close()
        self._steps.undo()
        self._shards.end_round(is_planned=current.draining is not None, have_all_stopped=current.have_all_stopped)
        self._note_what_is_held()

    def _save_in_background(self) -> None:
        """Starts a checkpoint between rounds, because anything may happen to the holders while they wait."""
        if self._periodic and self._replica.is_sharded:
            self._periodic.in_background(self._shards.save_between_rounds)
        # With remote storage, a rank copies its state before it sees others' claims, so only local rank 0 tries.
        elif self._periodic and self._replica.holds and not (self._periodic.shared.is_remote and _local("RANK")):
            self._periodic.save_in_background(self._replica)


def _of_a_collective(error: str | None) -> Fault | None:
    return Fault(error, causes.PEER) if error else None


def _local(name: str) -> int:
    return int(os.environ.get(f"LOCAL_{name}", 0))


def _gpu_of(replica: Replica) -> torch.device | None:
    """Returns the GPU that this rank trains on, or None for the CPU.

    A State without parameters will have a model attached later. That is assumed to be on a GPU if each rank has one.
    """
    if gpu := trees.devices(trees.tensors(replica.export()).values()).get("cuda"):
        return gpu
    if replica.parameters() or not torch.cuda.is_available() or torch.cuda.device_count() < _local("WORLD_SIZE"):
        return None
    return torch.device("cuda", _local("RANK"))
