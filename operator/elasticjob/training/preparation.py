"""Prepares the next round in one worker, while the current round trains."""

import logging
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from elasticjob.training.errors import Interrupted
from elasticjob.training.groups.group import Group
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.sync.stream import sender
from elasticjob.training.sync.stream.receiver import Receiver

log = logging.getLogger(__name__)

_BYTES_WORTH_STREAMING = 4 << 20  # of trained parameters


class Preparation:
    """Connects the next round's process group and streams the state to its new ranks, in a background thread.

    It calls `answer` once, with whether it succeeded. A failure does no harm: the round is then formed after a stop.
    """

    def __init__(self, number: int, group: Group, replica: Replica, answer: Callable[[bool], None]) -> None:
        self.number, self.group, self._replica, self._answer = number, group, replica, answer
        self.is_prepared = False
        self._sender: sender.Sender | None = None
        self._receiver: Receiver | None = None
        self._lock = threading.Lock()

    def start(self, latest: Group | None, timeout: timedelta | None) -> None:
        """Starts the thread. `latest` is the group in which this worker is training, or last trained."""
        threading.Thread(target=self._run, args=(latest, timeout), name="elasticjob-prepare", daemon=True).start()

    def before_update(self, optimizer: Any) -> None:
        if self._sender:
            self._sender.before_update(optimizer)

    def finish_streams(self) -> None:
        """Ends the streams at the switch of rounds. A new rank waits here for the holders' last updates."""
        if stream := self._sender or self._receiver:
            stream.finish()

    def abandon(self) -> None:
        """Cancels the preparation. The group's connections close when the last reference to it is dropped."""
        with self._lock:
            self.group.aborted.set()
        self._close_streams()

    def _run(self, latest: Group | None, timeout: timedelta | None) -> None:
        present = latest
        if latest and latest.aborted.is_set():
            latest.closed.wait()  # until then it would take the new sockets for its own, and shut them down
            present = None
        try:
            self.group.prepare(timeout)
            self._stream(is_holder=present is not None)
            if present:
                present.spare_sockets_of(self.group)
        except (Exception, Interrupted) as error:
            if not self.group.aborted.is_set():
                log.warning("Could not prepare the next round while training: %r", error)
            self.group.aborted.set()
        with self._lock:
            self.is_prepared = not (self.group.aborted.is_set() or (present and present.aborted.is_set()))
            self._answer(self.is_prepared)
        if not self.is_prepared:
            self._close_streams()

    def _stream(self, is_holder: bool) -> None:
        """Starts sending or receiving the state. A rank with an older state receives none, as that may be needed."""
        replica = self._replica
        sizes = {} if replica.is_sharded else sender.trained_sizes(replica)
        with self._lock:
            if self.group.aborted.is_set():
                raise Interrupted
            if replica.round is None and not is_holder:
                self._receiver = Receiver(replica, self.group.own_addresses()[0])
        # Only a holder knows which parameters are trainable now, so it reports their number.
        count = len(sizes) if sum(sizes.values()) >= _BYTES_WORTH_STREAMING else 0
        rows = self.group.exchange("roles", [count if is_holder else 0, self._receiver and self._receiver.invitation])
        holders = [rank for rank, (count, _) in enumerate(rows) if count][: max(count for count, _ in rows)]
        if self._receiver:
            self._receiver.catch_up(len(holders))
        elif self.group.rank in holders and (invitations := [invitation for _, invitation in rows if invitation]):
            stripe = sender.stripes(sizes, len(holders))[holders.index(self.group.rank)]
            self._sender = sender.Sender(replica, stripe, invitations)

    def _close_streams(self) -> None:
        if stream := self._sender or self._receiver:
            stream.close()
