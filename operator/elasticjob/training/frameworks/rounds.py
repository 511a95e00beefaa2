"""Runs a framework's loop through the rounds, for both adapters."""

import atexit
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch import nn

from elasticjob.training.compat.ddp import release
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import loading, ranks
from elasticjob.training.frameworks.beginnings import Beginnings
from elasticjob.training.frameworks.checkpoints import FrameworkCheckpoints
from elasticjob.training.frameworks.checks import world
from elasticjob.training.frameworks.checks.checks import Checks
from elasticjob.training.frameworks.patches import replaced
from elasticjob.training.frameworks.rank_zero import RankZero, earlier_output
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual import passes
from elasticjob.training.frameworks.virtual.loader import FullSizeLoader
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.frameworks.virtual.statistics_table import StatisticsTable
from elasticjob.training.frameworks.virtual.table import Table
from elasticjob.training.groups import messages, wrappers
from elasticjob.training.groups.exchange import Message
from elasticjob.training.model_state import generators, sharding
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.session import Session


class _NeedsOtherRanks(BaseException):
    pass


def _stop() -> None:
    raise _NeedsOtherRanks


class Rounds:
    """Runs a `Session` on a framework's live objects. The part "loop" holds the rest of the framework's state."""

    def __init__(
        self,
        framework: str,
        parts: dict[str, Any],
        ddp: wrappers.Renewable,
        checkpoints: FrameworkCheckpoints,
        loader: FullSizeLoader,
        script: ScriptState,
        virtual: VirtualRanks,
        rank_zero: RankZero,
    ) -> None:
        model: nn.Module = parts["model"]
        passes.refuse_inexact_layers(model)
        if ddp.wrapper is None and virtual.full_size > 1:
            raise UnsupportedScript(f"{framework} has not put the model into a DistributedDataParallel of its own")
        if ddp.wrapper is not None:
            passes.refuse_own_reduction(ddp.wrapper)
        self.replica = Replica()
        for name, part in parts.items():
            if kinds := sharding.kinds_of(part):
                raise UnsupportedScript(f"The {name} is sharded ({min(kinds)}), and not by the framework's own FSDP")
            self.replica.put(name, part)
        self.replica.put("outside", script.carried)  # after the loop, which resets the attributes that this restores
        # The loop has metrics that each rank logs for itself. A rank may not have noticed a changed tensor yet.
        self.replica.may_differ = {"loop", "outside"}
        checkpoints.carried = script.carried
        checkpoints.positions = lambda: self.replica.positions
        self._ddp, self._checkpoints = ddp, checkpoints
        self._session = Session(self.replica, checkpoints, loading.timeout, framework)
        self._session.rng_states = lambda replica: Table(replica, virtual)
        self._script, self.virtual, self._rank_zero = script, virtual, rank_zero
        virtual.follow(self.replica.modules(), script.values)
        self.statistics = StatisticsTable(self.replica, virtual, ddp.wrapper)
        self.replica.after_mending = self.statistics.mend
        self.checks = Checks(model, ddp.wrapper, script, self.replica, virtual, is_sharded=False)
        checkpoints.check_state, self.checks.forget_checkpoints_after = (
            self.checks.check_state,
            checkpoints.forget_after,
        )
        if ddp.wrapper and virtual.full_size > 1:
            self.checks.unreduced = [own for own in self.replica.parameters() if id(own) not in ddp.reduced]
        self._beginnings = Beginnings(loader, script, virtual, self.replica, checkpoints, is_sharded=False)
        self.accumulation: Callable[[], int | None] = lambda: None  # the adapter sets this
        self.stop_if_due, self.check_drift = self._session.stop_if_due, self._session.check_drift
        self.passes: passes.Passes | None = None  # the round's, if it is below the full size

    def run(self, adopt_world: Callable[[], None], train: Callable[[], None]) -> None:
        """Ends the loading, and calls `train` in each round until it returns."""
        if self._ddp.wrapper:
            release(self._ddp.wrapper)
        loading.end()

        def before_handover() -> None:
            self.checks.begin_round(dist.get_world_size())
            if self.replica.holds and (self.statistics.is_outdated or self._script.tensors.find_changed(False)):
                self.replica.begin_change()  # the first change of either has come too late for the last commit
            self.checks.compare_carried()
            agree_on_output(self._checkpoints, self.replica.round is not None)
            self._beginnings.require_alike_fingerprints()
            adopt_world()

        def train_in_round() -> None:
            self.checks.watch_constants(self._beginnings.begin_round())
            self._rank_zero.begin_round(self._checkpoints)
            self.passes = passes.for_round(self._ddp, self.virtual, self._script.attributes, self.replica.optimizers())
            self.statistics.begin_round()
            train()
            self.checks.check_state()
            self.check_drift()
            with suppress(_NeedsOtherRanks), world.without_collectives(instead=_stop):  # one rank runs the hooks
                self._checkpoints.save_last_step(self.replica)
            self._checkpoints.finish(self._checkpoints.output, ranks.in_the_round)
            self._rank_zero.end_training()

        self._session.accumulation = self.accumulation
        self._session.before_handover = before_handover
        with self.checks.installed():
            self._session.run(train_in_round)
        self._checkpoints.origin.note_end()
        if self._ddp.wrapper:  # it would keep gloo's threads alive, and Python aborts if one of them runs as it ends
            atexit.register(release, self._ddp.wrapper)

    def send_with_step(self, message: Message) -> None:
        """Has all ranks receive that message by the end of the step's commit."""
        assert self.replica.loop
        self.replica.loop.send_before_commit(message)

    def commit(self, may_stop: bool = True) -> None:
        """Commits a step. If the round is over, raises `Interrupted`, unless `may_stop` is false."""
        self.virtual.before_commit()
        self.statistics.before_commit(is_step=True)
        with self._script.attributes.standing_still():
            self.checks.before_commit()
            self._session.commit(may_stop)
        self.checks.after_step()

    def commit_stage(self) -> None:
        """Commits work between two steps, such as an evaluation."""
        self.virtual.before_commit()
        self.statistics.before_commit(is_step=False)
        self.checks.before_commit(is_step=False)
        self._session.commit_stage()

    def repeat_alone(self, hook: Callable[[], Any]) -> None:
        """Calls a hook that the job ran before this process joined, and rolls back its changes to the state.

        A script may set up its own attributes there. The other ranks take no part, so it stops at its first collective.
        """
        with (
            generators.kept(),
            suppress(_NeedsOtherRanks),
            world.without_collectives(instead=_stop),
            replaced(self, check_drift=_stop),
        ):
            hook()
        self.replica.roll_back()
        if self.replica.dirty:
            raise UnsupportedScript("The script changes weights as an epoch begins", "Do that as an epoch ends")


def agree_on_output(checkpoints: FrameworkCheckpoints, has_trained: bool) -> None:
    """Gives all ranks the output folder of one whose pod has trained. If none has, they use rank 0's."""
    own = checkpoints.output if has_trained else earlier_output()
    rows = messages.gather([own, checkpoints.output])
    checkpoints.move_to(next((earlier for earlier, _ in rows if earlier), rows[0][1]))
