"""Keeps every rank's RNG states in the training state, so that a lost rank's replacement can continue from them.

The ranks exchange them before each optimizer step, since a rank may be lost between that and its commit. A script that
draws no random numbers should not pay for this. So the ranks agree now and then on which generators to exchange.
"""

from collections.abc import Collection
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from elasticjob.training.groups import messages
from elasticjob.training.groups.exchange import Message
from elasticjob.training.model_state import digests, generators
from elasticjob.training.model_state.generators import KINDS
from elasticjob.training.model_state.replica import Replica, Tree


class RngStates(Protocol):
    """What a commit asks of the object that keeps the ranks' RNG states. `Randomness` explains each method."""

    @property
    def exchanges_early(self) -> bool: ...

    def begin(self) -> None: ...

    def end_set_up(self) -> None: ...

    def before_step(self) -> Message | None: ...

    def after_commit(self) -> Message | None: ...

    def detect_used_generators(self) -> None: ...


class Randomness:
    """Exchanges and restores one rank's RNG states in a round. All ranks must call each method at the same points."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._followed: Collection[str] = KINDS  # until two detections have shown which are in use
        self._seen_in_use: set[str] = set()
        self._reviewed: dict[str, Tensor] = {}
        self._draws_late = False  # the script draws between its first optimizer step and its commit

    def begin(self) -> None:
        """Restores or seeds the generators as the training function starts. The first round leaves them as they are."""
        replica = self._replica
        table = self._table = replica.positions.get("generators", {})
        self._is_new = bool(table) and dist.get_rank() >= len(table["torch"])
        if not table:
            self._exchange(KINDS)
        elif replica.step and replica.sampling:
            self._seed("set-up")  # or each round's DataLoader would give its workers the same seeds
        elif replica.step or not self._is_new:
            self._restore()

    def end_set_up(self) -> None:
        """Undoes the draws of the function's setup, since an uninterrupted run would not have made them again."""
        if self._table and (self._replica.step or self._is_new):
            self._restore()

    def before_step(self) -> Message | None:
        """Returns the RNG states to exchange before a step's first optimizer step, or a commit that has had none."""
        return self._message(self._followed, self._replica.coming)

    def after_commit(self) -> Message | None:
        """Returns the RNG states to exchange after a commit, unless those from before the step still hold."""
        self._table = {}
        is_due = self._draws_late or not self.exchanges_early
        return self._message(self._followed, self._replica.positions) if is_due else None

    def detect_used_generators(self) -> None:
        """Finds which generators have advanced on any rank, and exchanges those. It is a collective, for a commit."""
        own, table = generators.read_all(), self._replica.positions["generators"]
        used = [kind for kind, row in self._reviewed.items() if not torch.equal(row, own[kind])]
        is_late = any(not torch.equal(table[kind][dist.get_rank()], own[kind]) for kind in self._followed)
        rows = messages.gather([used, is_late])
        self._seen_in_use.update(*(kinds for kinds, _ in rows))
        self._draws_late |= any(late for _, late in rows)
        if self._reviewed:
            self._followed = sorted(self._seen_in_use)
        self._reviewed = own
        self._exchange(self._followed)

    @property
    def exchanges_early(self) -> bool:
        """Whether the ranks exchange their RNG states before the commit too, which needs an optimizer.

        Without one, the weights have already changed by then, and a collective that failed could lose the step.
        """
        return dist.get_world_size() > 1 and bool(self._replica.optimizers())

    def _restore(self) -> None:
        if self._is_new:
            self._seed("newcomer")
        else:
            generators.write({kind: rows[dist.get_rank()] for kind, rows in self._table.items()})

    def _seed(self, purpose: str) -> None:
        """Seeds the generators. Ranks that get the same samples get the same seed, as tensor parallelism needs."""
        replica = self._replica
        first = digests.checksum(self._table[kind][0] for kind in KINDS)
        generators.seed(purpose, first, replica.step, dist.get_rank() // replica.ranks_a_sample)

    def _exchange(self, kinds: Collection[str]) -> None:
        if message := self._message(kinds, self._replica.positions):
            message.receive(messages.gather_rows(message.own))

    def _message(self, kinds: Collection[str], positions: Tree) -> Message | None:
        """Returns this rank's RNG states of those kinds. All ranks' then go into the table in `positions`."""
        own = list(map(generators.read, kinds))

        def receive(rows: Tensor) -> None:
            columns = (column.contiguous() for column in rows.split(list(map(len, own)), dim=1))
            table = self._replica.positions.get("generators", {})
            positions["generators"] = table | dict(zip(kinds, columns, strict=True))

        return Message(torch.cat(own), receive) if own else None
