"""Holds one round's phase in a worker, with the threads and the sockets that must end with that round."""

import threading
import time
from collections.abc import Callable
from enum import Enum, auto

from elasticjob.training.groups.sockets import NewSockets

_JOIN_SECONDS = 0.1


class Phase(Enum):
    """Where a worker is in one round."""

    FORMING = auto()  # it connects to the other ranks, and they bring their states together
    TRAINING = auto()  # the script's function runs
    STOPPING = auto()  # no new step may begin, but one that has reached its optimizer may still be committed
    ABORTED = auto()  # collectives fail, or under NCCL leave garbage
    CLOSED = auto()  # the group is destroyed, so the next round can form its own
    FINISHED = auto()  # training is over. The group is left to the rest of the script, and can't be aborted


_TRANSITIONS = {
    Phase.FORMING: {Phase.TRAINING, Phase.STOPPING},
    Phase.TRAINING: {Phase.STOPPING, Phase.FINISHED},
    Phase.STOPPING: {Phase.ABORTED, Phase.FINISHED},
    Phase.ABORTED: {Phase.CLOSED},
    Phase.CLOSED: set(),
    Phase.FINISHED: set(),
}


class Scope:
    """Owns a round's phase, threads and sockets. Any thread may move the phase on, or wait for one."""

    def __init__(self) -> None:
        self.sockets = NewSockets()
        self._phases, self._changed = [Phase.FORMING], threading.Condition()
        self._threads: list[threading.Thread] = []

    @property
    def phase(self) -> Phase:
        return self._phases[-1]

    @property
    def is_stopping(self) -> bool:
        """Whether no new step may begin, now or ever again."""
        return Phase.STOPPING in self._phases

    @property
    def is_aborted(self) -> bool:
        """Whether collectives have stopped working."""
        return Phase.ABORTED in self._phases

    @property
    def has_trained(self) -> bool:
        return Phase.TRAINING in self._phases

    def enter(self, phase: Phase) -> bool:
        """Moves on to that phase, and returns whether it could. Another thread may have ended the round first."""
        with self._changed:
            if is_allowed := phase in _TRANSITIONS[self.phase]:
                self._phases.append(phase)
                self._changed.notify_all()
        return is_allowed

    def wait(self, *phases: Phase, timeout: float | None = None) -> bool:
        """Waits until the round has reached one of those phases, and returns whether it has."""
        with self._changed:
            return self._changed.wait_for(lambda: any(phase in self._phases for phase in phases), timeout)

    def start(self, name: str, function: Callable[[], None]) -> threading.Thread:
        """Calls the function in a new thread. It must return soon after the round is aborted."""
        thread = threading.Thread(target=function, name=f"elasticjob-{name}", daemon=True)
        thread.start()
        with self._changed:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return thread

    def close(self) -> None:
        """Lets the threads of an aborted round end. The time is limited, since one may be connecting to a lost peer."""
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        self.enter(Phase.CLOSED)
