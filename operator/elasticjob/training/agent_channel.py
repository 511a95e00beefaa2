"""The worker's end of the channel to its agent."""

import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from elasticjob.protocol import channel
from elasticjob.training.groups.drain import Drain
from elasticjob.training.groups.group import Group
from elasticjob.training.model_state.replica import Replica

_IDLE_SECONDS = 1
_DIRTY_TIMEOUT = 0.25


@dataclass
class Round:
    """One round as this worker sees it: its process group, and what is to be reported about it."""

    number: int
    reported_step: int  # as the job's status has it
    group: Group
    training: bool = False  # the hand-over is done
    resumed_from: int = 0
    steps_lost: int = 0
    stall_ms: int | None = None
    drain: Drain | None = None


class AgentChannel:
    """Receives the agent's orders and sends it reports.

    A thread listens, and breaks off the round when told to, since the script may be stuck in a collective.
    """

    def __init__(self, path: str, replica: Replica) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)
        self._socket.connect(path)
        self._replica = replica
        self.leave_by = 0.0  # once it is told to leave: until when it may try to save
        self.is_suspended = False  # and whether all the others leave too
        self._rounds: queue.SimpleQueue[Round | None] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, name="elasticjob-agent", daemon=True)
        self._listener.start()

    def tell(self, kind: str, **fields: Any) -> None:
        channel.send(self._socket, kind, **fields)

    def next_round(self, collective_error: str | None, when_idle: Callable[[], None]) -> Round | None:
        """Reports that the worker has paused, and waits for its next round. None if it is to leave.

        `when_idle` is called once if that round does not come at once.
        """
        for stream in (sys.stdout, sys.stderr):
            stream.flush()  # the next round has other log files
        self.tell("paused", collective_error=collective_error)
        try:
            return self._rounds.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            when_idle()
        return self._rounds.get()

    def close(self) -> None:
        """Says that training is done. From now on the agent treats this as any other worker."""
        self.tell("done")
        self._socket.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._socket.close()

    def _listen(self) -> None:
        current = None
        while message := channel.receive(self._socket):
            if message.kind == "leave":
                self.is_suspended = message.fields["suspended"]
                self.leave_by = time.monotonic() + message.fields["seconds"]
                break
            if message.kind == "join":
                current = _join(message)
                self._rounds.put(current)
            elif current and message.kind == "drain" and current.training:
                current.drain = current.drain or Drain(current.group, self._replica)
            elif current and message.kind in ("drain", "abort"):
                self._abort(current.group)
        if current:
            self._abort(current.group)
        self._rounds.put(None)

    def _abort(self, group: Group) -> None:
        """Aborts the group. A step that has reached its optimizer first gets a moment to reach its commit."""
        group.aborted.set()
        deadline = time.monotonic() + _DIRTY_TIMEOUT
        while self._replica.dirty and not group.severed and time.monotonic() < deadline:
            time.sleep(0.001)
        group.abort()


def _join(message: channel.Message) -> Round:
    """Takes on a round's variables and log files."""
    for target, file in enumerate(message.files, start=1):
        os.dup2(file, target)
        os.close(file)
    os.environ.update(message.fields["env"])
    return Round(message.fields["round"], message.fields["steps"], Group(message.fields["env"]))
