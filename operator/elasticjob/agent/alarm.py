"""What the agent's main thread sleeps on. A pipe, because a signal handler must not take a lock."""

import os
import select
from contextlib import suppress


class Alarm:
    def __init__(self) -> None:
        self._reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def ring(self) -> None:
        with suppress(BlockingIOError):
            os.write(self.writer, b"!")

    def wait(self, timeout: float | None = None) -> None:
        """Returns at once if it has rung since the last wait."""
        if select.select([self._reader], [], [], timeout)[0]:
            os.read(self._reader, 65536)

    def __del__(self) -> None:
        os.close(self._reader)
        os.close(self.writer)
