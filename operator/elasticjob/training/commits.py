"""Calls the script's training function once, and does the library's work around each of its steps."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from elasticjob.training import scalers
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.shards.manager import ShardManager
from elasticjob.training.steps import StepTracker
from elasticjob.training.storage.checkpoints import Checkpoints
from elasticjob.training.sync.comparison import Comparison
from elasticjob.training.sync.randomness import Randomness

Result = TypeVar("Result")


class Commits:
    """Watches the function's optimizers, keeps its RNG states and its shards' copies, and writes checkpoints."""

    def __init__(
        self,
        replica: Replica,
        steps: StepTracker,
        shards: ShardManager,
        checkpoints: Checkpoints | None,
        on_news: Callable[[], None],
        compares_each_commit: bool,
    ) -> None:
        """`on_news` is called when there may be something new to report about the state."""
        self._replica, self._steps, self._shards, self._on_news = replica, steps, shards, on_news
        self._checkpoints = checkpoints if dist.get_rank() == 0 else None  # for a state that is not sharded
        self._comparison = Comparison(replica, compares_each_commit, self._stray_scales)
        self._randomness = Randomness(replica)

    def train(
        self, function: Callable[[], Result], after_commit: Callable[[], None], is_stopping: Callable[[], bool]
    ) -> Result:
        """Calls the function, and returns its result.

        `after_commit` may raise to leave the round, and `is_stopping` says whether it soon will.
        """
        replica, steps = self._replica, self._steps
        self._randomness.begin()
        if self._checkpoints and not replica.is_sharded:
            self._save_first(self._checkpoints)

        def commit() -> None:
            self._end_step(is_stopping())
            after_commit()
            self._shards.after_commit()

        with steps.watching(commit):
            replica.on_attach, replica.end_set_up = self._attach, self._randomness.end_set_up
            steps.before_change, steps.exchange = self._before_change, self._randomness.exchange_early
            result = function()
        if replica.dirty:
            raise RuntimeError(
                "The function returned after optimizer.step() with no state.commit(). Call it each step."
            )
        steps.verifier.verify()
        self._shards.before_change()
        if replica.attached:
            self._shards.save_last_commit()
        elif checkpoints := self._checkpoints:
            checkpoints.health.persistently(lambda: checkpoints.save(replica))
        return result

    def end_stage(self) -> None:
        self._steps.commit_stage()
        self._randomness.after_commit()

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

    def _attach(self, parts: dict[str, Any], max_lag: int | None) -> None:
        self._steps.verifier.verify()
        self._shards.attach(parts, max_lag)
        self._randomness.end_set_up()
        self._on_news()

    def _before_change(self) -> None:
        self._replica.on_attach = None
        self._shards.before_change()

    def _stray_scales(self) -> dict[str, list[float]]:
        strays = scalers.outside(self._replica.objects.values())
        return {"a GradScaler that is not in the State": [scaler.get_scale() for scaler in strays]}

    def _end_step(self, is_stopping: bool) -> None:
        replica = self._replica
        self._steps.commit()
        self._randomness.after_commit()
        to_save = self._checkpoints if self._checkpoints and self._checkpoints.due else None
        is_periodic = self._comparison.is_due
        if self._comparison.after_commit(is_urgent=is_stopping or to_save is not None):
            self._on_news()
        if is_periodic:
            self._randomness.detect_used_generators()
        if to_save and not replica.attached:
            to_save.save_in_background(replica)
