"""Prepares the next round in one worker, while the current round trains."""

import logging
import threading
from collections.abc import Callable
from datetime import timedelta

from elasticjob.training.errors import Interrupted
from elasticjob.training.groups.group import Group
from elasticjob.training.groups.scope import Phase

log = logging.getLogger(__name__)


class Preparation:
    """Connects the next round's process group, in a background thread.

    It calls `answer` once, with whether it succeeded. A failure does no harm: the round is then formed after a stop.

    Only gloo is connected. By NCCL's rules, one thread may not start a communicator while another uses one on the same
    device: the start can synchronize the device, and so deadlock with a collective that some rank has yet to launch.
    """

    def __init__(self, number: int, group: Group, answer: Callable[[bool], None]) -> None:
        self.number, self.group, self._answer = number, group, answer
        self.is_prepared = False
        self._lock = threading.Lock()

    def start(self, latest: Group | None, timeout: timedelta | None) -> None:
        """Starts the thread. `latest` is the group in which this worker is training, or last trained."""
        self.group.scope.start("prepare", lambda: self._run(latest, timeout))

    def abandon(self) -> None:
        """Cancels the preparation. The group's connections close when the last reference to it is dropped."""
        with self._lock:
            self.group.scope.enter(Phase.STOPPING)

    def _run(self, latest: Group | None, timeout: timedelta | None) -> None:
        scope, present = self.group.scope, latest
        if latest and latest.scope.is_stopping:
            latest.scope.wait(Phase.CLOSED)  # until then it would take the new sockets for its own, and shut them down
            present = None
        try:
            self.group.prepare(timeout)
            if present:
                present.spare_sockets_of(self.group)
        except (Exception, Interrupted) as error:
            if not scope.is_stopping:
                log.warning("Could not prepare the next round while training: %r", error)
            scope.enter(Phase.STOPPING)
        with self._lock:
            self.is_prepared = not (scope.is_stopping or (present and present.scope.is_stopping))
            self._answer(self.is_prepared)
