"""What the agent's main thread sleeps on. A pipe, because a signal handler must not take a lock."""

import os
import select
import socket
from collections.abc import Sequence
from contextlib import suppress


class Alarm:
    def __init__(self) -> None:
        self._reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def ring(self) -> None:
        with suppress(BlockingIOError):
            os.write(self.writer, b"!")

    def wait(self, timeout: float | None = None, also: Sequence[socket.socket] = ()) -> None:
        """Returns at once if it has rung since the last wait, or if one of the sockets has something to read."""
        sources = select.poll()
        for source in (self._reader, *(end.fileno() for end in also)):
            sources.register(source, select.POLLIN)
        sources.poll(None if timeout is None else 1000 * timeout)
        with suppress(BlockingIOError):
            os.read(self._reader, 65536)

    def __del__(self) -> None:
        os.close(self._reader)
        os.close(self.writer)
