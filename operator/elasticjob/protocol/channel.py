"""The socket between an agent and a worker that uses `elasticjob.run`. Both ends come from the same copy.

The agent says:   join (with the round's variables and log files), drain, abort, leave.
The worker says:  paused (with a traceback, if a collective failed by itself), progress, done.
"""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_MAX_MESSAGE = 1 << 18


class Message(NamedTuple):
    kind: str
    fields: dict[str, Any]
    files: list[int]


def send(end: socket.socket, kind: str, files: Sequence[int] = (), **fields: Any) -> None:
    """If the other end is gone, `receive` says so."""
    with suppress(ConnectionError):
        socket.send_fds(end, [json.dumps([kind, fields]).encode()], files)


def receive(end: socket.socket) -> Message | None:
    """None once the other end is gone."""
    try:
        data, files, _, _ = socket.recv_fds(end, _MAX_MESSAGE, 2)
    except ConnectionError:
        return None
    for file in files:
        os.set_inheritable(file, False)
    return Message(*json.loads(data), files=files) if data else None  # type: ignore[misc]
