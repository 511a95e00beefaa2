"""Keeps every virtual rank's BatchNorm statistics in the job's state, so that any process can take that rank over.

Rank 0's are the trained model's, and Trainer evaluates with each rank's own. They are too large for the entries, so the
processes gather them on their devices. They do that before each optimizer step, since one may be lost after that.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import is_a
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.model_state.replica import STATISTICS, VIRTUAL_RANKS, Replica

_CHANGED_LATE = "statistics changed late"  # in an entry: a hook has done that between an optimizer step and its commit


class StatisticsTable:
    """Has a row for each rank. All processes must call each method at the same points."""

    def __init__(self, replica: Replica, ranks: VirtualRanks, ddp: Any) -> None:
        """`ddp` is None if the model is sharded, or trains on one rank."""
        self._replica, self._ranks, self._statistics = replica, ranks, ranks.statistics
        # Lightning's validation goes through DDP, which gives all ranks the statistics of rank 0 first.
        self._uses_each_ranks = not (ddp and ddp.broadcast_buffers and is_a(ddp.module, "LightningModule"))
        self._known = self._statistics.read()  # the first local rank's, as the table has them

    @property
    def is_outdated(self) -> bool:
        """Whether a hook has changed the statistics in the last step, for the first time and too late for the table."""
        return self._replica.positions.get(STATISTICS, True) is None

    def gather(self) -> None:
        """Gives the next commit all ranks' statistics. Call it after a step's last pass."""
        if (first := self._statistics.read()) is None:
            return
        size, full_size = dist.get_world_size(), self._ranks.full_size
        rows = [first if rank.statistics is None else rank.statistics for rank in self._ranks.local]
        own = torch.stack(rows + [first] * (-(-full_size // size) - len(rows)))
        dist.all_gather(list(by_process := own.new_empty(size, *own.shape)), own)
        self._replica.coming[STATISTICS], self._known = by_process.transpose(0, 1).flatten(0, 1)[:full_size], first

    def before_commit(self, is_step: bool) -> None:
        """Follows what hooks and evaluations have changed.

        A node that is lost during a collective here costs a step's state, so that is only for scripts that need it.
        """
        if not self._statistics:
            return
        # This waits for a GPU. Nothing cheaper would show a write through `.data`.
        replica, is_changed = self._replica, not self._statistics.are(self._known)
        if is_changed and self._uses_each_ranks and not self._ranks.is_full:
            raise UnsupportedScript(
                "A hook or an evaluation changes BatchNorm's statistics, of which each rank has its own",
                "Leave them to the training step",
            )
        if is_changed and is_step:
            self._ranks.local[0].entry[_CHANGED_LATE] = True
        if not (is_step and replica.step) or any(_CHANGED_LATE in entry for entry in replica.positions[VIRTUAL_RANKS]):
            self.gather()
        elif is_changed:
            replica.coming[STATISTICS] = None
            self._known = self._statistics.read()

    def begin_round(self) -> None:
        """Gives the local ranks their rows, once all processes have the state."""
        if self._statistics and (table := self._replica.positions.get(STATISTICS)) is not None:
            self._give_rows(table)
            self._replica.begin(self._replica.round or 0)  # a rollback must return to these
        self._known = self._statistics.read()

    def mend(self) -> None:
        """Takes the NaN and infinite numbers of a skipped step out of all rows."""
        replica = self._replica
        if (table := replica.coming.get(STATISTICS)) is not None:
            before = replica.positions.get(STATISTICS)
            mended = table.where(table.isfinite(), self._statistics.read() if before is None else before.to(table))
            replica.coming[STATISTICS] = mended
            self._give_rows(mended)
            self._known = self._statistics.read()

    def _give_rows(self, table: Tensor) -> None:
        (first, *others), own = self._ranks.local, self._statistics.read()
        self._statistics.write(table[first.number])
        for rank in others:
            rank.statistics = table[rank.number].to(own)
