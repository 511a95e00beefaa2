"""Gives each of a process's virtual ranks its own RNG states, batch statistics and changing values."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from elasticjob.training.compat import functions
from elasticjob.training.compat.ddp import broadcast_buffers
from elasticjob.training.errors import UnsupportedScript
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
    statistics: list[Tensor] | None = None  # its BatchNorm buffers, or None while they are the first local rank's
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
        self._buffers: list[tuple[dict[str, Any], str]] = []
        self._of_training: set[str] = set()  # the kinds of generator that the batches or the passes draw from
        self._of_hooks: set[str] = set()
        self._script_values: Values | None = None
        self.values = RankValues(None, [self.local[0].entry])

    def follow(self, model: nn.Module, values: Values) -> None:
        """Takes note of the model's batch statistics and of the script's values, for the rounds to come."""
        self._script_values = values
        norms = (module for module in model.modules() if isinstance(module, nn.modules.batchnorm._NormBase))
        self._buffers = [(m._buffers, name) for m in norms for name, found in m._buffers.items() if found is not None]

    def begin_round(self, entries: list[Entry]) -> None:
        """Takes over this round's ranks from the entries of all."""
        numbers = range(dist.get_rank(), self.full_size, dist.get_world_size())
        self.local = [VirtualRank(number, dict(entries[number])) for number in numbers]
        self.is_full = dist.get_world_size() == self.full_size
        rng.write(self.local[0].states)
        self.local[0].entry.update(rng.read())
        self.values = RankValues(self._script_values, [rank.entry for rank in self.local])
        self.values.take_over(entries)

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

    def read_statistics(self) -> list[Tensor]:
        return [holder[name].detach().clone() for holder, name in self._buffers]

    def write_statistics(self, statistics: list[Tensor] | None) -> None:
        if statistics:
            functions.copy_each([holder[name].detach() for holder, name in self._buffers], statistics)

    def sync_buffers(self, ddp: Any) -> None:
        """Gives all ranks the buffers of rank 0, if DDP would in its next forward pass. It then leaves that out."""
        if ddp.will_sync_module_buffers():
            broadcast_buffers(ddp)
            self.values.share_buffers()
            for rank in self.local:
                rank.statistics = None
        ddp.require_forward_param_sync = False
