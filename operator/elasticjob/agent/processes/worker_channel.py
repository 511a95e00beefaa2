"""The agent's end of the channel to one worker. A worker that connects stays from round to round."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from elasticjob.protocol import channel


class Resident:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.paused = False  # between rounds, with its state in memory
        self.done = False  # it has finished training, and is an ordinary worker again
        self.trouble: str | None = None  # the traceback of a collective that failed in this round
        self.progress: dict[str, Any] | None = None
        self._invitation: dict[str, Any] | None = None
        self._connected = False
        path.unlink(missing_ok=True)
        self._socket: socket.socket | None = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.bind(str(path))
        self._socket.listen()
        self._socket.setblocking(False)

    @property
    def can_pause(self) -> bool:
        return self._connected and not self.done

    @property
    def sockets(self) -> list[socket.socket]:
        """To wait on."""
        return [self._socket] if self._socket else []

    def invite(self, **fields: Any) -> None:
        """Into a round: at once, or when it connects."""
        self._invitation, self.trouble, self.progress = fields, None, None
        self.poll()

    def tell(self, order: str) -> None:
        self._invitation = None
        if self._socket and self.can_pause:
            channel.send(self._socket, order)

    def poll(self) -> None:
        with suppress(BlockingIOError):
            if self._socket and not self._connected:
                connection, _ = self._socket.accept()
                connection.setblocking(False)
                self._socket.close()
                self._socket, self._connected = connection, True
            while self._socket:
                self._hear(channel.receive(self._socket))
        if self._socket and self.paused and self._invitation:
            channel.send(self._socket, "join", **self._invitation)
            self.paused, self._invitation = False, None

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self.paused = None, False

    def _hear(self, message: channel.Message | None) -> None:
        if message is None:
            self.close()
        elif message.kind == "paused":
            self.paused, self.trouble = True, message.fields["trouble"]
        elif message.kind == "progress":
            self.progress = message.fields
        elif message.kind == "done":
            self.done = True
