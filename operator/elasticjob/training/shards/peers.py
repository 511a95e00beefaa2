"""Serves this process's pieces to its peers, and asks them for theirs. Neither needs the other to be in a round."""

import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from elasticjob.training.connection import Connection, listen
from elasticjob.training.model_state import pieces
from elasticjob.training.model_state.pieces import Contents, Piece, Read, Version
from elasticjob.training.shards.store import Address, Inventory, PieceStore

# Timeouts, in seconds of silence. A member's is long, because a lost member ends the round anyway.
MEMBER_PATIENCE, OUTSIDER_PATIENCE = 120, 3

_CONNECT_SECONDS = 0.5
_SIGN_OF_LIFE_SECONDS = 0.5


@dataclass(frozen=True)
class Peer:
    """A client of another process's server.

    Methods raise `OSError` if it is gone, unauthenticated or lacks the piece.
    """

    address: Address
    patience: float = OUTSIDER_PATIENCE
    check: Callable[[], None] = lambda: None  # called while it waits

    def inventory(self) -> Inventory:
        with self._asking("inventory") as (_, inventory):
            return inventory  # type: ignore[no-any-return]

    def contents(self, version: Version, number: int) -> Contents:
        with self._asking("contents", version, number) as (_, contents):
            return contents  # type: ignore[no-any-return]

    def read(self, version: Version, number: int, reads: Sequence[Read]) -> None:
        blocks = [(read.slot, read.offsets, tuple(read.target.shape)) for read in reads]
        with self._asking("blocks", version, number, blocks) as (connection, dtypes):
            for read, dtype in zip(reads, dtypes, strict=True):
                connection.receive_tensor(read.target, dtype)

    def copy(self, version: Version, number: int) -> Piece:
        """Copies a whole piece into this process's host memory."""
        contents = self.contents(version, number)
        tensors = pieces.host_tensors(contents.slots, number)
        self.read(version, number, [Read(at, (0,) * tensor.dim(), tensor) for at, tensor in tensors.items()])
        return Piece(version, number, contents, [tensors[slot.index] for slot in contents.slots])

    def adopt(self, version: Version, number: int, holder: Address) -> None:
        """Asks the peer to copy a piece from `holder`, which is leaving, and waits until it has."""
        with self._asking("adopt", version, number, holder) as (connection, has_copied):
            while not has_copied:
                has_copied = connection.receive()

    @contextmanager
    def _asking(self, *request: Any) -> Iterator[tuple[Connection, Any]]:
        with closing(Connection(self._connect(), self.patience, self.check)) as connection:
            connection.authenticate_server(self.address)
            connection.send(request)
            yield connection, connection.receive()

    def _connect(self) -> socket.socket:
        give_up_at = time.monotonic() + self.patience
        while time.monotonic() < give_up_at:
            with suppress(TimeoutError):
                return socket.create_connection(self.address[:2], _CONNECT_SECONDS)
            self.check()
        raise TimeoutError("the peer does not answer")


class Server:
    """Answers each request in a thread of its own. It refuses one by closing the connection."""

    def __init__(self, store: PieceStore, host: str) -> None:
        self._store, self._listener = store, listen(host)
        self._listener.settimeout(None)
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_hex(16))
        threading.Thread(target=self._accept, name="elasticjob-pieces", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                end, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[end], name="elasticjob-pieces", daemon=True).start()

    def _serve(self, end: socket.socket) -> None:
        with suppress(OSError), end, closing(Connection(end, MEMBER_PATIENCE)) as connection:
            connection.authenticate_client(self.address)
            self._answer(connection, *connection.receive())

    def _answer(self, connection: Connection, kind: str, *details: Any) -> None:
        if kind == "inventory":
            connection.send(self._store.inventory())
        elif kind == "adopt":
            self._adopt(connection, *details)
        elif (piece := self._store.get(*details[:2])) and kind == "contents":
            connection.send(piece.contents)
        elif piece:
            blocks = [pieces.block(piece.tensors[slot], offsets, sizes) for slot, offsets, sizes in details[2]]
            connection.send([block.dtype for block in blocks])
            for block in blocks:
                connection.send_tensor(block)

    def _adopt(self, connection: Connection, version: Version, number: int, holder: Address) -> None:
        """Copies a piece from a leaving peer. Refuses if this process is leaving too, as the piece could be lost."""

        def copy() -> None:
            with suppress(OSError):
                self._store.put([Peer(holder).copy(version, number)])

        if not (self._store.facts.is_leaving or self._store.get(version, number)):
            copier = threading.Thread(target=copy, name="elasticjob-pieces", daemon=True)
            copier.start()
            while copier.is_alive():
                connection.send(False)
                copier.join(_SIGN_OF_LIFE_SECONDS)
        if self._store.get(version, number) and not self._store.facts.is_leaving:
            connection.send(True)
