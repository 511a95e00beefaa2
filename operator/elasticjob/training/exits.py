"""Saves a worker's state as it exits, since it may be the last to hold it."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from elasticjob.training.groups import group
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.shards.manager import ShardManager
from elasticjob.training.storage.checkpoints import Checkpoints

TERMINATED = 128 + signal.SIGTERM

_RETRY_SECONDS = 1


class Leave(NamedTuple):
    """The agent's order to leave."""

    by: float  # on the monotonic clock
    is_suspended: bool  # all the others leave too
    is_unannounced: bool = False  # the operator has not answered the signal, as when the job has been deleted


def save(
    replica: Replica, shards: ShardManager, checkpoints: Checkpoints | None, leave: Leave | None, is_together: bool
) -> None:
    """Saves the state that this rank holds.

    `leave` is None if the rank is exiting on an exception. `is_together` then says that all ranks have raised it.
    """
    deadline, is_suspended, is_unannounced = leave or Leave(0, False)
    if checkpoints and not leave and replica.round is not None:
        checkpoints.health.require_answer()  # the error must not wait for an outage to end
    if not replica.is_sharded:
        if checkpoints and replica.holds:
            _keep_trying(lambda: checkpoints.save(replica, is_suspended or is_unannounced), deadline)
            checkpoints.save_differing_parts(replica)
    else:
        shards.end_round(have_all_stopped=True)
        is_needed = not (leave and shards.hand_on(deadline, is_suspended))
        if checkpoints and is_needed:
            checkpoints.wait()  # for this rank's part of an earlier one
            _keep_trying(shards.save_between_rounds if leave or is_together else shards.save_after_error, deadline)
    if checkpoints:
        checkpoints.wait()


def _keep_trying(write: Callable[[], None], deadline: float) -> None:
    """Retries `write` until the deadline. The status shows the error, so somebody may fix it in the grace period."""
    while time.monotonic() + _RETRY_SECONDS < deadline:
        with suppress(OSError):
            return write()
        time.sleep(_RETRY_SECONDS)
    return write()


def destroy_group() -> None:
    """Destroys the process group at exit, except after an error: peers would then fail before this rank reports."""
    if not hasattr(sys, "last_value"):
        group.destroy_all()


@contextmanager
def deferred_termination() -> Iterator[threading.Event]:
    """Makes SIGTERM set an event in place of ending the process, unless the script has a handler of its own."""
    terminated = threading.Event()
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield terminated
        return
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        yield terminated
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
