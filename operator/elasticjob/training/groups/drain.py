"""Keeps the time limits of a planned change, in which all ranks train on to the same commit.

The ranks agree on that commit in their `Exchange`, where they would wait for a frozen rank. In a prepared change, the
operator does not end the round for a member that is leaving anyway, so the ranks have to give up by themselves.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from elasticjob.training.groups.exchange import Stop
from elasticjob.training.groups.group import Group
from elasticjob.training.groups.scope import Phase

_HEARING_TIMEOUT = 2
_POLL_SECONDS = 0.25


class Drain:
    """This rank's order to stop at a commit."""

    def __init__(self, group: Group) -> None:
        self._group, self._since = group, time.monotonic()
        self._have_all_heard = self.is_for_a_switch = False
        group.scope.start("drain", self._count_ranks)

    @property
    def wish(self) -> Stop:
        """How this rank wants to stop. It waits only briefly for the others, as this pod alone may have been told."""
        together = Stop.SWITCH if self.is_for_a_switch else Stop.TOGETHER
        return together if time.monotonic() < self._since + _HEARING_TIMEOUT else Stop.NOW

    def limit(self, seconds: float, give_up: Callable[[], None]) -> None:
        """Calls `give_up` after `seconds`, or once some rank seems gone."""

        def watch() -> None:
            if self._is_over_within(patience := _HEARING_TIMEOUT + 2 * _POLL_SECONDS):  # the count lags by two polls
                return
            if not (self._have_all_heard and self._is_over_within(seconds - patience)):
                give_up()

        self._group.scope.start("drain-limit", watch)

    def _is_over_within(self, seconds: float) -> bool:
        return self._group.scope.wait(Phase.STOPPING, Phase.FINISHED, timeout=seconds)

    def _count_ranks(self) -> None:
        """Asks the round's store whether all ranks have the order, unless they stop soon anyway."""
        if self._is_over_within(_POLL_SECONDS):
            return
        with suppress(RuntimeError):  # the store is gone, or the group was aborted meanwhile
            store = self._group.store("drain")
            heard = store.add("heard", 1)
            while heard < self._group.size and not self._is_over_within(_POLL_SECONDS):
                heard = store.add("heard", 0)
            self._have_all_heard = heard == self._group.size
