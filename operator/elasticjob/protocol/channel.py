"""The socket between an agent and a worker that resizes in place.

The agent sends `join` (with the round's variables and log files), `prepare` (with the next round's variables),
`abandon`, `drain`, `abort`, `signalled` and `leave` (with the fields of `training.exits.Leave`). The worker sends
`paused` (with a `Fault`, if it has ended the round by itself), `prepared`, `progress`, `state` (a `StateReport`),
`ending` and `done`. Both ends come from the same copy of this package, so the messages need no version. Each end
ignores a kind of message that it does not know.
"""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_MAX_MESSAGE = 1 << 18


class Message(NamedTuple):
    """One message, with the open files that came with it."""

    kind: str
    fields: dict[str, Any]
    files: list[int]


class StateReport(NamedTuple):
    """What one worker, or all workers of a node, report about the training state."""

    held: tuple[int, int] | None = None  # the round and the step of the state, if it is a holder
    saved_step: int | None = None
    storage_problem: str = ""
    differing_parts: tuple[str, ...] = ()
    is_sharded: bool = False
    same_run: bool = False  # the agent adds this


class Fault(NamedTuple):
    """Why a worker has paused without an order: a collective has failed, or some rank has wrong numbers."""

    message: str
    cause: str  # one of those in `causes`
    rank: int | None = None  # these three are as in `records.Outcome`
    step: int | None = None
    sources: Sequence[str] = ()


def send(end: socket.socket, kind: str, files: Sequence[int] = (), **fields: Any) -> None:
    """Sends one message. If the other end is gone this does nothing, and `receive` reports it."""
    with suppress(OSError):
        socket.send_fds(end, [json.dumps([kind, fields]).encode()], files)


def receive(end: socket.socket) -> Message | None:
    """Returns the next message, or None once the other end is gone."""
    try:
        data, files, _, _ = socket.recv_fds(end, _MAX_MESSAGE, 2)
    except ConnectionError:
        return None
    for file in files:
        os.set_inheritable(file, False)
    return Message(*json.loads(data), files=files) if data else None  # type: ignore[misc]
