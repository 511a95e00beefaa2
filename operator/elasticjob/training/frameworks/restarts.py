"""Runs a framework's loop for one round when its FSDP has sharded the model, which can't be resharded in place.

To its agent this is a script that is restarted at each change. But it saves when it is told to stop, resumes by itself,
and trains on the batches of all virtual ranks. So it gives the same run at any size.
"""

import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from elasticjob.training import exits
from elasticjob.training.frameworks import loading, ranks, rounds
from elasticjob.training.frameworks.beginnings import Beginnings
from elasticjob.training.frameworks.checkpoints import FrameworkCheckpoints
from elasticjob.training.frameworks.checks.checks import Checks
from elasticjob.training.frameworks.rank_zero import RankZero
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual import passes
from elasticjob.training.frameworks.virtual.loader import FullSizeLoader
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.frameworks.virtual.statistics_table import StatisticsTable
from elasticjob.training.frameworks.virtual.table import Table
from elasticjob.training.groups.exchange import Exchange, Message, Stop
from elasticjob.training.model_state import generators
from elasticjob.training.model_state.replica import Replica


class Restarts:
    """Replaces `Rounds` under FSDP. Its replica has no weights, only the state to roll back after a repeated hook."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        loop: Any,
        checkpoints: FrameworkCheckpoints,
        loader: FullSizeLoader,
        script: ScriptState,
        virtual: VirtualRanks,
        rank_zero: RankZero,
    ) -> None:
        passes.refuse_inexact_layers(model)
        self.replica = Replica()
        self.replica.put("loop", loop)
        self.replica.put("rates", _Settings(optimizers))
        self.passes: passes.Passes | None = None
        self._model, self._optimizers, self._checkpoints = model, optimizers, checkpoints
        checkpoints.is_sharded, checkpoints.positions = True, lambda: self.replica.positions
        self.accumulation: Callable[[], int | None] = lambda: None  # which makes no difference to FSDP's sizes
        self._signalled = threading.Event()
        self._exchange = Exchange(lambda: Stop.NOW if self._signalled.is_set() else Stop.NO)
        self._script, self.virtual, self._rank_zero = script, virtual, rank_zero
        virtual.follow([model], script.values)
        self.statistics = StatisticsTable(self.replica, virtual, None)
        self.checks = Checks(model, None, script, self.replica, virtual, is_sharded=True)
        checkpoints.check_state, self.checks.forget_checkpoints_after = (
            self.checks.check_state,
            checkpoints.forget_after,
        )
        self._beginnings = Beginnings(loader, script, virtual, self.replica, checkpoints, is_sharded=True)

    def run(self, adopt_world: Callable[[], None], train: Callable[[], None]) -> None:
        """Ends the loading, loads the job's last whole checkpoint if it has one, and calls `train`."""
        loading.end(keeps_group=True)
        rounds.agree_on_output(self._checkpoints, has_trained=False)
        adopt_world()
        self._checkpoints.restore(self.replica, -1, has_stepped=loading.steps_taken > 0)
        self.replica.begin(0)
        self._randomness = Table(self.replica, self.virtual)
        self._randomness.begin()
        self.statistics.begin_round()
        self._beginnings.require_alike_fingerprints()
        self.checks.watch_constants(self._beginnings.begin_round())
        self._rank_zero.begin_round(self._checkpoints)
        if not self.virtual.is_full:
            self.passes = passes.ShardedPasses(self._model, self.virtual, self._script.attributes, self._optimizers)
        before = signal.signal(signal.SIGTERM, lambda *_: self._signalled.set())
        self.checks.begin_round(dist.get_world_size())
        try:
            with self.checks.installed():
                train()
            self.checks.check_state()
            self._checkpoints.finish(self._checkpoints.output, ranks.in_the_round)
            self._checkpoints.origin.note_end()
        finally:
            signal.signal(signal.SIGTERM, before)

    def send_with_step(self, message: Message) -> None:
        """Exchanges that message at once, since the step's own exchange comes only after its commit."""
        self._exchange.run(message)

    def commit(self, may_stop: bool = True) -> None:
        """Commits a step, and agrees on whether to stop, since SIGTERM may reach the ranks in different steps."""
        self.virtual.before_commit()
        self.statistics.before_commit(is_step=True)
        self.checks.before_commit()
        self.replica.commit()
        self._exchange.run(self._randomness.after_commit())
        self.checks.after_step()
        if may_stop:
            self.stop_if_due()

    def commit_stage(self) -> None:
        self.virtual.before_commit()
        self.statistics.before_commit(is_step=False)
        self.checks.before_commit(is_step=False)
        self.replica.commit(is_step=False)
        self._exchange.run(self._randomness.after_commit())

    def check_drift(self) -> None:
        """Does nothing, because no two ranks have the same shards."""

    def stop_if_due(self) -> None:
        if self._exchange.is_stop_agreed:
            self._checkpoints.save_before_restart(self.replica.step)
            if bucket := self._checkpoints.bucket:
                bucket.wait(ranks.in_the_round)
            sys.exit(exits.TERMINATED)

    def repeat_alone(self, hook: Callable[[], Any]) -> None:
        """Repeats a hook as `Rounds.repeat_alone` does, but with collectives, since all ranks are new and call it."""
        with generators.kept():
            hook()
        self.replica.roll_back()


class _Settings:
    """The optimizers' learning rates and other settings, without their sharded state."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers

    def state_dict(self) -> list[dict[str, Any]]:
        return [{name: value for name, value in group.items() if name != "params"} for group in self._groups()]

    def load_state_dict(self, saved: list[dict[str, Any]]) -> None:
        for group, settings in zip(self._groups(), saved, strict=True):
            group.update(settings)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]
