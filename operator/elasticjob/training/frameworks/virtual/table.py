"""Keeps every virtual rank's entry in the job's state, so that any process can take that rank over.

The processes exchange what has changed before each optimizer step, since one may be lost between that and its commit.
"""

import pickle
from typing import Any

import torch.distributed as dist
from torch import Tensor

from elasticjob.training.frameworks.virtual import rng, seeds
from elasticjob.training.frameworks.virtual.ranks import Entry, VirtualRanks
from elasticjob.training.groups import messages
from elasticjob.training.groups.exchange import Message
from elasticjob.training.model_state.replica import VIRTUAL_RANKS, Replica, Tree

_SPARE_BYTES = 64


def entries_in(positions: Tree, full_size: int) -> list[Entry]:
    """Returns the entries of a state or of a checkpoint's record, or [] if it has none.

    Release 0.1 stored the RNG states of the real ranks. Any further rank gets new ones.
    """
    if VIRTUAL_RANKS in positions or not (table := positions.get("generators")):
        return list(positions.get(VIRTUAL_RANKS, []))
    real = [{kind: rng.as_text(rows[rank]) for kind, rows in table.items()} for rank in range(len(table["torch"]))]
    return [*real, *(seeds.fresh(real[0], rank) for rank in range(len(real), full_size))]


class Table:
    """Takes the place of the library's `Randomness`. All processes must call each method at the same points."""

    def __init__(self, replica: Replica, ranks: VirtualRanks) -> None:
        self._replica, self._ranks = replica, ranks
        self._entries: list[Entry] = []
        self._sizes = 0, 0  # of the longest message in each of the last two exchanges
        self._draws_late = False  # the script draws between its optimizer's step and the commit

    def begin(self) -> None:
        """Gives this process its ranks. In the first round, their entries come from the processes as they are."""
        replica, ranks = self._replica, self._ranks
        self._entries = entries_in(replica.positions, ranks.full_size) or seeds.first_entries(ranks)
        kept = {name: value for name, value in replica.positions.items() if name != "generators"}
        replica.positions = kept | {VIRTUAL_RANKS: self._entries}
        ranks.begin_round(self._entries)
        if ranks.values.tracked:  # a rollback must return to this rank's values, and not to a donor's
            replica.begin(replica.round or 0)

    def end_set_up(self) -> None:
        """Does nothing, because an adapter's setup draws no random numbers."""

    @property
    def exchanges_early(self) -> bool:
        """Whether the exchange comes before the commit."""
        return dist.get_world_size() > 1 and bool(self._replica.optimizers())

    def before_step(self) -> Message:
        return self._message(self._replica.coming)

    def after_commit(self) -> Message | None:
        return self._message(self._replica.positions) if self._draws_late or not self.exchanges_early else None

    def detect_used_generators(self) -> None:
        """Finds out whether the exchange before a step is too early. It is a collective, for a commit."""
        if any(messages.gather(bool(self._changes()))):
            self._draws_late, message = True, self._message(self._replica.positions)
            message.receive(messages.gather_rows(message.own))

    def _changes(self) -> dict[int, Entry]:
        found = {
            number: {name: value for name, value in entry.items() if value != self._entries[number].get(name)}
            for number, entry in self._ranks.entries().items()
        }
        return {number: changed for number, changed in found.items() if changed}

    def _message(self, positions: dict[str, Any]) -> Message:
        own = pickle.dumps(self._changes())

        def receive(packed: Tensor) -> None:
            rows, entries = messages.unpack(packed, own), list(self._entries)
            for row in rows:
                for number, changed in pickle.loads(row).items():
                    entries[number] = entries[number] | changed
            positions[VIRTUAL_RANKS] = self._entries = entries
            self._sizes = self._sizes[1], max(map(len, rows))

        return Message(messages.pack(own, min(self._sizes) + _SPARE_BYTES), receive)
