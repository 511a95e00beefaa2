"""The agent's end of the channel to one worker."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from elasticjob.protocol import channel


class WorkerChannel:
    """Listens for one worker, and tracks what it has said.

    Only a worker that uses the library connects. It can then be paused, and stays from round to round.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.paused = False  # between rounds, with its state in memory
        self.is_ending = False  # it has taken its last step, so a change of round is best avoided
        self.done = False  # it has finished training, and is an ordinary worker again
        self.fault: channel.Fault | None = None  # in this round
        self.progress: dict[str, Any] | None = None
        self.state = channel.StateReport()
        self.is_prepared: bool | None = None  # None until it has answered the latest `prepare`
        self._next_round: dict[str, Any] | None = None
        self._joined = 0  # the latest round that it was sent
        self._preparation = 0
        self._to_prepare: dict[str, Any] | None = None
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
        """The sockets that the agent polls for this worker's messages."""
        return [self._socket] if self._socket else []

    def offer_round(self, **fields: Any) -> None:
        """Tells the worker to join a round: at once if it has paused or has prepared it, and else when it pauses."""
        self._next_round, self.fault, self.progress = fields, None, None
        self.poll()

    def prepare(self, number: int, env: dict[str, str]) -> None:
        """Tells the worker to begin that preparation as soon as it has loaded. The number 0 cancels a preparation."""
        self._preparation, self.is_prepared = number, None
        self._to_prepare = {"number": number, "env": env} if number else None
        if self._socket and self.can_pause:
            channel.send(self._socket, "abandon")
        self.poll()

    def tell(self, order: str, **fields: Any) -> None:
        """Sends an order if the worker can pause, and cancels any round that it has not yet been sent."""
        self._next_round = None
        if self._socket and self.can_pause:
            channel.send(self._socket, order, **fields)

    def poll(self) -> None:
        """Handles whatever has arrived, without waiting."""
        with suppress(BlockingIOError):
            if self._socket and not self._connected:
                connection, _ = self._socket.accept()
                connection.setblocking(False)
                self._socket.close()
                self._socket, self._connected = connection, True
            while self._socket:
                self._handle(channel.receive(self._socket))
        if not (self._socket and self.can_pause):
            return
        if (offer := self._next_round) and (self.paused or offer.get("preparation")):
            channel.send(self._socket, "join", **offer)
            self.paused, self.is_ending, self._next_round, self._joined = False, False, None, offer["round"]
        if self._to_prepare:
            channel.send(self._socket, "prepare", **self._to_prepare)
            self._to_prepare = None

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self.paused = None, False
        if not self.done:
            self.state = self.state._replace(held=None)

    def _handle(self, message: channel.Message | None) -> None:
        if message is None:
            self.close()
        elif message.fields.pop("round", self._joined) < self._joined:
            pass  # a late message about the previous round
        elif message.kind == "prepared" and message.fields["number"] == self._preparation:
            self.is_prepared = message.fields["is_prepared"]
        elif message.kind == "paused":
            self.paused, self.fault = True, (fault := message.fields["fault"]) and channel.Fault(*fault)
        elif message.kind == "progress":
            self.progress = message.fields
        elif message.kind == "state":
            fields: Any = {
                name: tuple(value) if isinstance(value, list) else value for name, value in message.fields.items()
            }
            self.state = channel.StateReport(**fields)
        elif message.kind == "ending":
            self.is_ending = True
        elif message.kind == "done":
            self.done = True
