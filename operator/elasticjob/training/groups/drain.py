"""A planned change lets the step in progress finish, so that no rank is caught dirty and no work is repeated.

Ranks hear of it at different moments, and train on meanwhile. The last to hear names a commit that is just far enough
ahead for all to learn of it. The first to reach a commit from that one on stops there, and names that step. The others
can all reach it, and none can pass the next. When all have, they abort. It costs nothing until it happens.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from elasticjob.training.groups.group import Group
from elasticjob.training.model_state.replica import Replica

_HEARING_TIMEOUT = 2
_STRAGGLER_TIMEOUT = 5
_NOTICE_SECONDS = 0.1
_POLL_SECONDS = 0.01


def commits_ahead(since_commit: float, step_seconds: float) -> int:
    """How many commits from the last is the first that gives all ranks notice."""
    return math.ceil((min(since_commit, step_seconds) + _NOTICE_SECONDS) / step_seconds) if step_seconds else 0


class Drain:
    """This rank's part in agreeing on the commit to stop at. It talks through the round's store, from a thread."""

    def __init__(self, group: Group, replica: Replica, ahead: Callable[[], int]) -> None:
        """`ahead` gives `commits_ahead` as of now."""
        self._group, self._replica, self._ahead = group, replica, ahead
        self._earliest = math.inf
        self.has_arrived = False  # at the commit that was agreed on
        self._all_have_heard, self._stopped = threading.Event(), threading.Event()
        threading.Thread(target=self._agree, name="elasticjob-drain", daemon=True).start()

    @property
    def is_due(self) -> bool:
        """Whether this rank is to stop at the commit that it has just made."""
        return self._replica.step >= self._earliest

    def stop_here(self) -> None:
        """Stops this rank at the commit that it has just made. Returns when the group can be aborted."""
        self._stopped.set()
        self._group.aborted.wait(_STRAGGLER_TIMEOUT)

    def limit(self, seconds: float, give_up: Callable[[], None]) -> None:
        """Gives up after that long, or as soon as some rank seems to be gone. In a switch, nobody else would."""

        def watch() -> None:
            if not (self._all_have_heard.wait(_HEARING_TIMEOUT) and self._group.aborted.wait(seconds)):
                give_up()

        threading.Thread(target=watch, name="elasticjob-drain-limit", daemon=True).start()

    def _agree(self) -> None:
        with suppress(RuntimeError):  # the store is gone, or the group was aborted meanwhile
            store = self._group.store("drain")
            self._earliest = self._learn_earliest(store)
            while not self._stopped.wait(_POLL_SECONDS):
                if self._group.aborted.is_set():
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
        """The first commit to stop at. Any will do if some rank does not hear, as when only this pod was told."""
        if store.add("heard", 1) == self._group.size:
            store.set("earliest", str(self._replica.step + self._ahead()))
        give_up_at = time.monotonic() + _HEARING_TIMEOUT
        while not store.check(["earliest"]):
            if self._group.aborted.wait(_POLL_SECONDS) or time.monotonic() > give_up_at:
                return 0
        self._all_have_heard.set()
        return int(store.get("earliest"))
