"""What one rank of a held job has for resuming, also from a checkpoint that is from before the job was held."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from elasticjob.training.frameworks.ranks import rank
from elasticjob.training.frameworks.script_state.batch_norm import Statistics
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual import rng, same_data, table
from elasticjob.training.frameworks.virtual.rank_values import RankValues
from elasticjob.training.frameworks.virtual.ranks import Entry, VirtualRank
from elasticjob.training.frameworks.virtual.samples import Checksums
from elasticjob.training.model_state.replica import STATISTICS, Tree


class Resumption(NamedTuple):
    """A checkpoint to resume from."""

    path: str
    record: Tree | None  # this rank's, or None if the checkpoint is from before the job was held
    positions: Tree  # those of the virtual ranks, if it is

    @property
    def entry(self) -> Entry:
        """The entry of this rank's virtual rank, or {}."""
        return next(iter(self._entries[rank() :]), {})

    @property
    def generators(self) -> Tree:
        """This rank's RNG states, as far as they are known."""
        return dict(self.record["generators"]) if self.record else rng.as_rows(VirtualRank(rank(), self.entry).states)

    @property
    def samples(self) -> Checksums:
        """The checksums of this rank's training loaders, as far as they are known."""
        if self.record:
            return dict(self.record["samples"])
        return same_data.checksums_in(self.entry) if rank() == 0 else {}

    def restore_own_values(self, script: ScriptState, models: Iterable[nn.Module]) -> None:
        """Gives the script this rank's values and buffers, in place of those that the checkpoint's writer had."""
        if self.record:
            script.restore_buffers(self.record["script"])
            return
        RankValues(script.values).take_over([dict(self.entry)], self._entries)
        if (statistics := self.positions.get(STATISTICS)) is not None:
            Statistics(models).write(statistics[rank()])

    @property
    def _entries(self) -> list[Entry]:
        return table.entries_in(self.positions, rank() + 1)
