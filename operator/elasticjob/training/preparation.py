"""Prepares the next round in one worker, while the current round trains."""

import logging
import threading
from collections.abc import Callable
from datetime import timedelta

from elasticjob.training.errors import Interrupted
from elasticjob.training.groups.group import Group

log = logging.getLogger(__name__)


class Preparation:
    """Connects the next round's process group, in a background thread.

    It calls `answer` once, with whether it succeeded. A failure does no harm: the round is then formed after a stop.
    """

    def __init__(self, number: int, group: Group, answer: Callable[[bool], None]) -> None:
        self.number, self.group, self._answer = number, group, answer
        self.is_prepared = False
        self._lock = threading.Lock()

    def start(self, latest: Group | None, timeout: timedelta | None) -> None:
        """Starts the thread. `latest` is the group in which this worker is training, or last trained."""
        threading.Thread(target=self._run, args=(latest, timeout), name="elasticjob-prepare", daemon=True).start()

    def abandon(self) -> None:
        """Cancels the preparation. The group's connections close when the last reference to it is dropped."""
        with self._lock:
            self.group.aborted.set()

    def _run(self, latest: Group | None, timeout: timedelta | None) -> None:
        present = latest
        if latest and latest.aborted.is_set():
            latest.closed.wait()  # until then it would take the new sockets for its own, and shut them down
            present = None
        try:
            self.group.prepare(timeout)
            if present:
                present.spare_sockets_of(self.group)
        except (Exception, Interrupted) as error:
            if not self.group.aborted.is_set():
                log.warning("Could not prepare the next round while training: %r", error)
            self.group.aborted.set()
        with self._lock:
            self.is_prepared = not (self.group.aborted.is_set() or (present and present.aborted.is_set()))
            self._answer(self.is_prepared)
