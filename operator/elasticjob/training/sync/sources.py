"""The places that a new round's state can come from. All ranks choose the same one, and load it together."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch.distributed as dist

from elasticjob.training.model_state.replica import Replica
from elasticjob.training.shards.manager import ShardManager
from elasticjob.training.shards.survey import CompleteVersion
from elasticjob.training.sync import matching, transfer
from elasticjob.training.sync.donor import RankReport


class StateSource(ABC):
    """One complete version of the state."""

    @abstractmethod
    def load(self, replica: Replica, shards: ShardManager) -> None:
        """Gives that version to this rank. All ranks call it."""


@dataclass(frozen=True)
class Donor(StateSource):
    """One rank has the whole state, and broadcasts it to those that lack its version.

    A broadcast goes from GPU to GPU, and serves all new ranks at once. Pieces would pass through the hosts' memory.
    """

    rank: int
    version: tuple[int, int, int] | None  # None if no other rank can have it
    reports: list[RankReport]

    def load(self, replica: Replica, shards: ShardManager) -> None:
        shards.forget()
        lacking = {
            rank for rank, report in enumerate(self.reports) if not self.version or report.version != self.version
        }
        if not (lacking := lacking - {self.rank}):
            return
        common = matching.common_tensors(replica, self.reports, self.rank, lacking)
        if dist.get_rank() == self.rank:
            transfer.send(replica, leave_out=common)
        elif dist.get_rank() in lacking:
            transfer.receive(replica, self.rank)
        else:
            transfer.relay(replica, self.rank)


@dataclass(frozen=True)
class PiecesInMemory(StateSource):
    """The members and the leavers have the pieces of a sharded state, and each rank reads its own shards from those."""

    found: CompleteVersion

    def load(self, replica: Replica, shards: ShardManager) -> None:
        shards.resume_from_memory(self.found)


@dataclass(frozen=True)
class PiecesInStorage(StateSource):
    """A checkpoint has the state, and each rank reads its own shards from that."""

    name: str

    def load(self, replica: Replica, shards: ShardManager) -> None:
        shards.resume_from_checkpoint(self.name)
