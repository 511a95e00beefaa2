"""A planned change lets the step in progress finish, so that no rank is caught dirty and no work is repeated.

Ranks hear of it at different moments. The first to reach a commit stops there, and names that step. The others
can all reach it, and none can pass the next. When all have, they abort. It costs nothing until it happens.
"""

import threading
import time
from contextlib import suppress

from elasticjob.training.groups.group import Group
from elasticjob.training.model_state.replica import Replica

_STRAGGLER_TIMEOUT = 5
_POLL_SECONDS = 0.002


class Drain:
    """This rank's part in agreeing on the commit to stop at. It talks through the round's store, from a thread."""

    def __init__(self, group: Group, replica: Replica) -> None:
        self._group, self._replica = group, replica
        self._stopped = threading.Event()
        threading.Thread(target=self._agree, name="elasticjob-drain", daemon=True).start()

    def stop_here(self) -> None:
        """Stops this rank at the commit that it has just made. Returns when the group can be aborted."""
        self._stopped.set()
        self._group.aborted.wait(_STRAGGLER_TIMEOUT)

    def _agree(self) -> None:
        with suppress(RuntimeError):  # the store is gone, or the group was aborted meanwhile
            store = self._group.store("drain")
            while not self._stopped.wait(_POLL_SECONDS):
                if self._group.aborted.is_set():
                    return
                if store.check(["step"]) and self._replica.step >= int(store.get("step")):
                    break
            store.compare_set("step", "", str(self._replica.step))
            if store.add("arrived", 1) == self._group.size:
                store.set("all", "yes")
            while not store.check(["all"]) and not self._group.aborted.is_set():
                time.sleep(_POLL_SECONDS)
        self._group.abort()
