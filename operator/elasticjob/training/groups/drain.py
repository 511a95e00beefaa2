"""Stops all ranks at the same commit for a planned change, so that none is dirty and no work is repeated.

Ranks get the order at different moments, and keep training meanwhile. The last to get it picks a commit just far enough
ahead for all to learn of it. The first rank to reach that commit or a later one stops there, and publishes its step.
The others can all reach that step, and none can pass the next. When all have arrived, they abort the group. There is no
overhead until a drain begins.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from elasticjob.training.groups.group import Group
from elasticjob.training.groups.scope import Phase
from elasticjob.training.model_state.replica import Replica

_HEARING_TIMEOUT = 2
_STRAGGLER_TIMEOUT = 5
_NOTICE_SECONDS = 0.1
_POLL_SECONDS = 0.01


def commits_ahead(since_commit: float, step_seconds: float) -> int:
    """Returns how many commits ahead the stop must be for all ranks to learn of it in time."""
    return math.ceil((min(since_commit, step_seconds) + _NOTICE_SECONDS) / step_seconds) if step_seconds else 0


class Drain:
    """This rank's part in agreeing on the commit to stop at. It talks through the round's store, from a thread."""

    def __init__(self, group: Group, replica: Replica, ahead: Callable[[], int]) -> None:
        """`ahead` returns the current value of `commits_ahead`."""
        self._group, self._scope, self._replica, self._ahead = group, group.scope, replica, ahead
        self._earliest = math.inf
        self.has_arrived = False  # at the commit that was agreed on
        self._have_all_heard, self._stopped = False, threading.Event()
        self._scope.start("drain", self._agree)

    @property
    def is_due(self) -> bool:
        """Whether this rank is to stop at the commit that it has just made."""
        return self._replica.step >= self._earliest

    def stop_here(self) -> None:
        """Stops this rank at the commit that it has just made. Returns when the group can be aborted."""
        self._stopped.set()
        self._is_over_within(_STRAGGLER_TIMEOUT)

    def limit(self, seconds: float, give_up: Callable[[], None]) -> None:
        """Calls `give_up` after `seconds`, or once some rank seems gone. In a switch, nothing else would time out."""

        def watch() -> None:
            if self._is_over_within(_HEARING_TIMEOUT):
                return
            if not (self._have_all_heard and self._is_over_within(seconds - _HEARING_TIMEOUT)):
                give_up()

        self._scope.start("drain-limit", watch)

    def _is_over_within(self, seconds: float) -> bool:
        return self._scope.wait(Phase.STOPPING, Phase.FINISHED, timeout=seconds)

    def _agree(self) -> None:
        with suppress(RuntimeError):  # the store is gone, or the group was aborted meanwhile
            store = self._group.store("drain")
            self._earliest = self._learn_earliest(store)
            while not self._stopped.wait(_POLL_SECONDS):
                if self._is_over_within(0):
                    return
                if store.check(["step"]) and self._replica.step >= int(store.get("step")):
                    break
            self.has_arrived = True
            store.compare_set("step", "", str(self._replica.step))
            if store.add("arrived", 1) == self._group.size:
                store.set("all", "yes")
            store.wait(["all"])
        self._group.abort()

    def _learn_earliest(self, store: dist.Store) -> int:
        """Returns the earliest step to stop at, or 0 if some rank gets no order, as when only this pod was told."""
        if store.add("heard", 1) == self._group.size:
            store.set("earliest", str(self._replica.step + self._ahead()))
        give_up_at = time.monotonic() + _HEARING_TIMEOUT
        while not store.check(["earliest"]):
            if self._is_over_within(_POLL_SECONDS) or time.monotonic() > give_up_at:
                return 0
        self._have_all_heard = True
        return int(store.get("earliest"))
