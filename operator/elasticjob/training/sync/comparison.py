"""Finds parts of the state that differ between ranks.

A hand-over gives every rank the donor's copy. A part that was meant to differ, such as a reader's shard, or that only
rank 0 kept up, is then wrong, and nothing else would say so.
"""

import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

import torch.distributed as dist

from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests
from elasticjob.training.model_state.replica import Replica

log = logging.getLogger(__name__)

_LEAST_SECONDS_BETWEEN = 2
_MOST_SHARE_OF_TIME = 0.001


def own_digests(replica: Replica) -> dict[str, str]:
    """By part. A new process's tensors are left out, because they may rightly be random."""
    parts = {name: part for name, part in replica.parts.items() if name not in replica.may_differ}
    return {f"state.{name}": digests.of(part, replica.round is not None) for name, part in parts.items()}


def note_differences(replica: Replica, rows: Collection[Mapping[str, str]]) -> None:
    """Takes the digests of ranks that should have the same state."""
    for name in sorted({name for row in rows for name in row} - replica.differing):
        if len({row.get(name) for row in rows}) > 1:
            replica.differing.add(name)
            log.warning("%s differs between ranks. A change of nodes may replace it with another rank's.", name)


class PeriodicComparison:
    """Compares the ranks at some commits of one round. Each comparison also settles the step of the next."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._due = replica, replica.step + 1
        self._last_step, self._last_at, self._last_cost = replica.step, time.monotonic(), 0.0

    @property
    def is_due(self) -> bool:
        return self._replica.step >= self._due and dist.get_world_size() > 1

    def compare(self, others: Mapping[str, Any]) -> None:
        """`others` are things outside the state that must be the same too, by name."""
        step, started = self._replica.step, time.monotonic()
        own = own_digests(self._replica) | {name: digests.of(value) for name, value in others.items()}
        seconds_a_step = max((started - self._last_at) / (step - self._last_step), 1e-6)
        rows, paces, costs = zip(*messages.gather([own, seconds_a_step, self._last_cost]), strict=True)
        note_differences(self._replica, rows)
        # The lowest cost is that of the last rank to arrive, which has waited for nobody.
        pause = max(_LEAST_SECONDS_BETWEEN, min(costs) / _MOST_SHARE_OF_TIME)
        self._due = step + max(1, round(pause / max(paces)))
        self._last_step, self._last_at = step, time.monotonic()
        self._last_cost = self._last_at - started
