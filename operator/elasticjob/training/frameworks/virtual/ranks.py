"""Gives each of a process's virtual ranks its own RNG states, batch statistics and changing values."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from elasticjob.training.compat.ddp import broadcast_buffers
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.script_state.batch_norm import Statistics
from elasticjob.training.frameworks.script_state.values import Values
from elasticjob.training.frameworks.virtual import identity, rng
from elasticjob.training.frameworks.virtual.rank_values import RankValues, part_of
from elasticjob.training.model_state.generators import KINDS

Entry = dict[str, Any]  # plain values, each of which is replaced whole: RNG states, a reader's cursor and the like


@dataclass(eq=False)
class VirtualRank:
    """One rank of the run at the full size."""

    number: int
    entry: Entry  # its part of the job's state
    statistics: Tensor | None = None  # BatchNorm's, or None while they are the first local rank's
    kept: dict[Any, Any] = field(default_factory=dict)  # what lasts for one round, such as its loaders

    @property
    def states(self) -> rng.States:
        return {kind: self.entry[kind] for kind in KINDS if kind in self.entry}

    @property
    def states_and_values(self) -> Entry:
        """The part of its entry that a pass or an evaluation needs."""
        return self.states | part_of(self.entry)


class VirtualRanks:
    """The virtual ranks whose home is this process.

    The first has the process's own number, and its states are in the global generators. So the hooks, which run once
    in a process, run as that rank. The others' states are swapped in for their batches, passes and evaluations.
    """

    def __init__(self, full_size: int, number: int) -> None:
        """`number` is the rank that the script has been shown while it loads."""
        self.full_size, self.local = full_size, [VirtualRank(number, {})]
        self.show_in_framework: Callable[[int], AbstractContextManager[Any]] = lambda _: nullcontext()
        self.is_full = True  # and so nothing needs to be swapped or shown
        self.update_cursors: Callable[[], None] = lambda: None  # it brings the entries up to date
        self._of_training: set[str] = set()  # the kinds of generator that the batches or the passes draw from
        self._of_hooks: set[str] = set()
        self.statistics, self.values = Statistics(), RankValues()

    def follow(self, models: Iterable[nn.Module], values: Values) -> None:
        """Takes note of the models' batch statistics and of the script's values, for the rounds to come."""
        self.statistics, self.values = Statistics(models), RankValues(values)

    def begin_round(self, entries: list[Entry]) -> None:
        """Takes over this round's ranks from the entries of all."""
        numbers = range(dist.get_rank(), self.full_size, dist.get_world_size())
        self.local = [VirtualRank(number, dict(entries[number])) for number in numbers]
        self.is_full = dist.get_world_size() == self.full_size
        rng.write(self.local[0].states)
        self.local[0].entry.update(rng.read())
        self.values.take_over([rank.entry for rank in self.local], entries)

    def entries(self) -> dict[int, Entry]:
        """Returns the local ranks' entries as they are now."""
        self.update_cursors()
        self.check_hook_draws()
        return {rank.number: rank.entry for rank in self.local}

    @contextmanager
    def shown(self, rank: VirtualRank) -> Iterator[None]:
        """Shows the script that rank's number and the full size inside the block."""
        with nullcontext() if self.is_full else self.showing(rank.number):
            yield

    @contextmanager
    def showing(self, number: int) -> Iterator[None]:
        """Shows any rank's number, also at the full size and while the script loads."""
        with identity.showing(number, self.full_size), self.show_in_framework(number):
            yield

    @contextmanager
    def drawing(self, rank: VirtualRank, is_for_training: bool = True) -> Iterator[None]:
        """Has the block draw its random numbers as that rank, which may be a borrowed one."""
        first = self.local[0]
        if self.is_full:
            yield
            return
        self.check_hook_draws()
        before = rank.states
        rng.write(rng.changes(first.states, before))
        try:
            yield
        finally:
            rank.entry.update(after := rng.read())
            rng.write(rng.changes(after, first.states))
        if is_for_training:
            self.note_training_draws(*rng.changes(before, after))

    def note_training_draws(self, *kinds: str) -> None:
        """Records that the result depends on those generators, and raises if a hook has drawn from one."""
        self._of_training.update(kinds)
        if not self.is_full and (shared := self._of_training & self._of_hooks):
            raise UnsupportedScript(
                f"A hook draws from the {min(shared)} random generator, which the training uses too",
                "Draw inside torch.random.fork_rng(), or from a new generator",
            )

    def accept_draws(self) -> list[str]:
        """Counts the latest draws as the first rank's, and returns their kinds. The others will repeat that work."""
        first = self.local[0]
        first.entry.update(drawn := rng.changes(first.entry, rng.read()))
        return list(drawn)

    def check_hook_draws(self) -> None:
        """Accounts for what the hooks have drawn. A rank that had the first one's state would have drawn the same."""
        first, *others = self.local
        before, kinds = first.states, self.accept_draws()
        for rank in others:
            rank.entry.update({kind: first.entry[kind] for kind in kinds if rank.entry.get(kind) == before.get(kind)})
        if kinds and not self.is_full:
            self._of_hooks.update(kinds)
            self.note_training_draws()

    def before_commit(self) -> None:
        """Raises for draws that no rank accounts for, while the step can still be kept out of a checkpoint."""
        if not (self.is_full and dist.get_world_size() > 1):  # otherwise the exchange before the commit does this
            self.entries()

    def sync_buffers(self, ddp: Any) -> None:
        """Gives all ranks the buffers of rank 0, if DDP would in its next forward pass. It then leaves that out."""
        if ddp.will_sync_module_buffers():
            broadcast_buffers(ddp)
            self.values.share_buffers()
            for rank in self.local:
                rank.statistics = None
        ddp.require_forward_param_sync = False
