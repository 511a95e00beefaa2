"""Calls the script's training function once, and does the library's work around each of its steps."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from elasticjob.training.groups.exchange import Exchange, Message
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.shards.manager import ShardManager
from elasticjob.training.steps import StepTracker
from elasticjob.training.storage.checkpoints import Checkpoints
from elasticjob.training.sync.comparison import Comparison
from elasticjob.training.sync.randomness import Randomness, RngStates

Result = TypeVar("Result")


class Listener(NamedTuple):
    """What the session does at a commit."""

    after_commit: Callable[[], None]  # it raises to leave the round
    report_state: Callable[[], None]
    exchange: Exchange  # from which it learns when to leave


class Commits:
    """Watches the function's optimizers, keeps its RNG states and its shards' copies, and writes checkpoints.

    While the function runs, this is the replica's `loop`, which the script's State and samplers call.
    """

    def __init__(
        self,
        replica: Replica,
        steps: StepTracker,
        shards: ShardManager,
        checkpoints: Checkpoints | None,
        comparison: Comparison,
        listener: Listener,
        rng_states: Callable[[Replica], RngStates] = Randomness,
    ) -> None:
        self._replica, self._steps, self._shards = replica, steps, shards
        self._checkpoints = checkpoints if dist.get_rank() == 0 else None  # for a state that is not sharded
        self._comparison, self._randomness, self._listener = comparison, rng_states(replica), listener
        self._exchange, self._has_exchanged = listener.exchange, False  # since the last commit
        self._cursors: Message | None = None
        self._of_the_step: Message | None = None
        self.may_attach = True  # until the first step

    def train(self, function: Callable[[], Result]) -> Result:
        """Calls the function, saves the last step, and returns the function's result."""
        replica = self._replica
        self._randomness.begin()
        if self._checkpoints:
            self._checkpoints.lease.hold()
            if not replica.is_sharded:
                self._save_first(self._checkpoints)
        try:
            with self._steps.watching(self):
                result = function()
        finally:
            self._cursors = None  # they keep a Stream's workers alive
        if replica.dirty:
            raise RuntimeError(
                "The function returned after optimizer.step() with no state.commit(). Call it each step."
            )
        self._steps.verifier.verify()
        self._comparison.check_drift()
        self._shards.before_change()
        if replica.attached:
            self._shards.save_last_commit()
        elif checkpoints := self._checkpoints:
            checkpoints.health.persistently(lambda: checkpoints.save(replica))
        return result

    def attach(self, parts: dict[str, Any], max_lag: int | None) -> None:
        """Adds the parts that last for this round, and fills them from the job's state."""
        self._steps.verifier.verify()
        self._shards.attach(parts, max_lag)
        self._randomness.end_set_up()
        self._listener.report_state()

    def end_set_up(self) -> None:
        self._randomness.end_set_up()

    def send_at_commit(self, message: Message | None) -> None:
        self._cursors = message

    def send_before_commit(self, message: Message) -> None:
        self._of_the_step = message

    def interrupt_if_due(self) -> None:
        self._steps.interrupt_if_due()

    def vote(self) -> None:
        """Raises unless all ranks' collectives have succeeded. It comes before each change that can't be undone."""
        self._steps.verifier.verify(self._exchange_before_step)
        self.may_attach = False
        self._shards.before_change()

    def commit(self) -> None:
        """Commits a step, compares the ranks, starts what is due to be saved, and leaves the round if it is over."""
        replica, comparison = self._replica, self._comparison
        if replica.sampling and replica.total is not None and replica.step >= replica.total:
            raise RuntimeError(f"state.commit() was called more often than the Sampler has steps ({replica.total}).")
        self.vote()  # for a collective since the optimizer's step, or a step that a GradScaler skipped
        if self._of_the_step:
            self._exchange.run(self._take_message())
        replica.commit()
        self._steps.begin_step()

        to_save = self._checkpoints if self._checkpoints and self._checkpoints.due else None
        is_periodic, rng_states = comparison.is_due, self._randomness.after_commit()
        cursors, self._cursors = self._cursors, None
        self._exchange_after_commit(rng_states, comparison.after_commit(to_save is not None), cursors)
        if comparison.finish(self._exchange.is_stop_agreed, self._exchange.is_switch):
            self._listener.report_state()
        if is_periodic:
            self._randomness.detect_used_generators()

        if to_save and not replica.attached:
            to_save.save_in_background(replica)
        self._listener.after_commit()
        self._shards.after_commit()

    def check_drift(self) -> None:
        """Raises `RanksDrifted` if some have. It is a collective, for before a save that the script makes."""
        self._comparison.check_drift()

    def commit_stage(self) -> None:
        """Commits work between two steps, so that it is not repeated."""
        self.vote()
        self._replica.commit(is_step=False)
        self._exchange_after_commit(self._randomness.after_commit())

    def _exchange_before_step(self) -> bool:
        """Runs the step's exchange early if the RNG states or the vote need one there. Returns whether it has."""
        if self._has_exchanged or not self._randomness.exchanges_early:
            return False
        if (rng_states := self._randomness.before_step()) or self._steps.verifier.is_needed:
            finite = self._steps.finite.message() if self._steps.finite else None
            self._exchange.run(self._take_message(), rng_states, finite)
            self._has_exchanged = True
        return self._has_exchanged

    def _take_message(self) -> Message | None:
        message, self._of_the_step = self._of_the_step, None
        return message

    def _exchange_after_commit(self, *messages: Message | None) -> None:
        if any(messages) or not self._has_exchanged:
            self._exchange.run(*messages)
        self._has_exchanged = False

    def _save_first(self, checkpoints: Checkpoints) -> None:
        """Writes a first checkpoint if there is none, so that an unusable folder fails the job before its first step.

        Once the job has taken a step, such an error is only reported in the status.
        """
        replica = self._replica
        if checkpoints.shared.is_remote:  # the hand-over has already checked remote storage
            if not replica.step:
                checkpoints.save_in_background(replica)
        elif checkpoints.newest_step() is None:
            with suppress(*([OSError] if replica.step else [])):
                checkpoints.save(replica)
