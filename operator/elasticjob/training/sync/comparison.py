"""Finds parts of the state that differ between ranks.

A hand-over or a checkpoint gives every rank one rank's copy. A part that was meant to differ, such as a reader's shard,
or that only rank 0 updates, would then be wrong. A lost rank can't be asked any more, so the ranks compare as they
train.

Values and small tensors are compared by their digests. Parameters and large tensors cost more. They are compared less
often, by a sample, and to a tolerance, because other hardware may round an optimizer's step differently.
"""

import pickle
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist

from elasticjob.training.groups import messages
from elasticjob.training.groups.exchange import Message
from elasticjob.training.model_state import digests
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.model_state.samples import Elements
from elasticjob.training.sync.drift import Drift

_LEAST_SECONDS_BETWEEN = 2
_MOST_SHARE_OF_TIME = 0.001


class StateDiffers(Exception):
    """A part of the state differs between ranks, and going on would replace it with one rank's copy."""

    def __init__(self, parts: Collection[str], circumstance: str) -> None:
        super().__init__(
            f"These parts of the state differ between ranks: {', '.join(sorted(parts))}. {circumstance} "
            "Give them the same value on every rank, or keep them out of the State."
        )


def own_digests(replica: Replica) -> dict[str, str]:
    """Returns a digest of each part of the state. A new process's tensors are left out, since they may be random."""
    return {name: digests.of(part, replica.round is not None) for name, part in _compared_parts(replica).items()}


def differences(rows: Collection[Mapping[str, str]]) -> set[str]:
    """Returns the names whose digests are not the same in all rows."""
    return {name for name in set[str]().union(*rows) if len({row.get(name) for row in rows}) > 1}


def differing_tensors(replica: Replica, ranks: Collection[int]) -> set[str]:
    """Returns the parts whose parameters or large tensors differ among those ranks. All ranks call it."""
    first, is_compared = min(ranks), dist.get_rank() in ranks
    own = {name: Elements(part) for name, part in _compared_parts(replica).items()} if is_compared else {}
    theirs = pickle.loads(messages.broadcast(pickle.dumps(own) if dist.get_rank() == first else b"", first))
    odd = [name for name, elements in own.items() if name in theirs and not elements.are_close_to(theirs[name])]
    return set[str]().union(*messages.gather(odd))


def _compared_parts(replica: Replica) -> dict[str, Any]:
    return {f"state.{name}": part for name, part in replica.parts.items() if name not in replica.may_differ}


class Comparison:
    """Compares the ranks during one round, and records on the replica what differs. Every rank calls it each commit."""

    def __init__(
        self,
        replica: Replica,
        at_each_commit: bool,
        others: Callable[[], Mapping[str, Any]],
        drift: Drift | None = None,
    ) -> None:
        """`others` returns values outside the state that must also be the same on all ranks, by name.

        `drift` is None outside a job, where no new round could follow.
        """
        self._drift, self._drift_checked_at = drift, replica.step
        self._replica, self._at_each_commit, self._others = replica, at_each_commit, others
        self._is_checkpoint_due = False  # on any rank
        self._due, self._reported = replica.step + 1, replica.differing
        self._last_step, self._last_at, self._last_cost = replica.step, time.monotonic(), 0.0

    @property
    def is_due(self) -> bool:
        """Whether this commit has a periodic comparison. Each of those sets the step of the next."""
        return self._replica.step >= self._due and dist.get_world_size() > 1

    def after_commit(self, is_checkpoint_due: bool) -> Message | None:
        """Returns this rank's digest for the commit's exchange, if that is to be compared."""
        if not (self.is_due or (self._at_each_commit and dist.get_world_size() > 1)):
            return None
        own = own_digests(self._replica)
        row = torch.tensor([is_checkpoint_due, *bytes.fromhex(digests.of(own))], dtype=torch.uint8, device="cpu")
        return Message(row, lambda rows: self._compare_digests(own, rows.tolist()))

    def finish(self, is_stopping: bool, is_switch: bool = False) -> bool:
        """Compares the large tensors after that exchange, if that is due. Returns whether to report the result."""
        is_due, is_saved = self.is_due, self._at_each_commit and self._is_checkpoint_due
        is_last = is_stopping or self._replica.step == self._replica.total  # so a save may follow
        # A switch of rounds would lose the result, so it leaves drift to the hand-over.
        if (is_saved or is_last) and not (is_stopping and is_switch):
            self.check_drift()
        if is_due:
            self._compare_periodically(is_stopping)
        elif dist.get_world_size() > 1 and (is_saved or (self._at_each_commit and is_stopping)):
            self._compare_tensors()
        # A part that differs only now and then must not cost a report in each step.
        if is_news := is_due or not self._replica.differing <= self._reported:
            self._reported = self._replica.differing
        return is_news

    def check_drift(self) -> None:
        """Raises `RanksDrifted` if some have since the last check. It is a collective."""
        if self._drift and self._drift_checked_at != self._replica.step and dist.get_world_size() > 1:
            self._drift_checked_at = self._replica.step
            self._drift.check()

    def _compare_digests(self, own: dict[str, str], rows: list[list[int]]) -> None:
        """Records which parts differ. It takes a collective only if some do."""
        self._is_checkpoint_due = any(row[0] for row in rows)
        if all(row[1:] == rows[0][1:] for row in rows):
            self._replica.note_differing("digests", ())
            return
        try:
            self._replica.note_differing("digests", differences(messages.gather(own)))
        except BaseException:  # a rank was lost, so the names of the differing parts are unknown
            self._replica.note_differing("digests", self._replica.differing or ["a part of the State"])
            raise

    def _compare_tensors(self) -> None:
        self._replica.note_differing("tensors", differing_tensors(self._replica, range(dist.get_world_size())))

    def _compare_periodically(self, is_stopping: bool) -> None:
        step, started = self._replica.step, time.monotonic()
        if self._drift and not (is_stopping or self._last_cost):  # the round's first step is a part of its stall
            self._drift.check(only="if first")
        elif not is_stopping:
            self.check_drift()
        self._compare_tensors()
        others = {name: digests.of(value) for name, value in self._others().items()}
        seconds_a_step = max((started - self._last_at) / (step - self._last_step), 1e-6)
        rows, paces, costs = zip(*messages.gather([others, seconds_a_step, self._last_cost]), strict=True)
        self._replica.note_differing("others", differences(rows))
        # The lowest cost is that of the last rank to arrive, which has waited for nobody.
        pause = max(_LEAST_SECONDS_BETWEEN, min(costs) / _MOST_SHARE_OF_TIME)
        self._due = step + max(1, round(pause / max(paces)))
        self._last_step, self._last_at = step, time.monotonic()
        self._last_cost = self._last_at - started
