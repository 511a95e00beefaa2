"""Lets the agent's main thread sleep until something happens."""

import os
import select
import socket
from collections.abc import Sequence
from contextlib import suppress


class Alarm:
    """Wakes the main thread from a thread or a signal handler.

    It is a pipe, as a signal handler must not take a lock.
    """

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def ring(self) -> None:
        with suppress(BlockingIOError):
            os.write(self.writer, b"!")

    def wait(self, timeout: float | None = None, also: Sequence[socket.socket] = ()) -> None:
        """Sleeps until the alarm rings or one of the sockets can be read. A ring since the last wait counts."""
        sources = select.poll()
        for source in (self._reader, *(end.fileno() for end in also)):
            sources.register(source, select.POLLIN)
        sources.poll(None if timeout is None else 1000 * timeout)
        with suppress(BlockingIOError):
            os.read(self._reader, 65536)

    def __del__(self) -> None:
        os.close(self._reader)
        os.close(self.writer)
