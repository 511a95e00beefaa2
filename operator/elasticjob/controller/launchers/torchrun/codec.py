"""Encodes and decodes torchrun's rendezvous state: a base64 pickle, which any process in the job can write.

Allowing only five classes stops code from running, but a pickle of plain data can still exhaust memory or
overflow the C stack. So this builds on the pure-Python unpickler, whose opcodes can be restricted too.
"""

import base64
import io
import pickle
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import Any, ClassVar

from elasticjob.controller.launchers.torchrun.state import Node, State
from elasticjob.controller.planning.view import UnreadableError

MAX_BYTES = 1024 * 1024  # three times what the largest job needs
_MAX_TUPLE = 16

_TORCH = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
_STAND_INS: dict[type, str] = {State: "_RendezvousState", Node: "_NodeDesc"}
_CLASSES = {(_TORCH, name): cls for cls, name in _STAND_INS.items()} | {
    ("datetime", cls.__name__): cls for cls in (datetime, timedelta, timezone)
}


def decode(value: str) -> State:
    """Decodes a rendezvous state. Raises `UnreadableError` for anything else, and never runs code from the value."""
    if len(value) > MAX_BYTES:
        raise UnreadableError(f"the state is larger than the limit of {MAX_BYTES} bytes")
    try:
        state = _Unpickler(io.BytesIO(base64.b64decode(value, validate=True))).load()
        _check_shape(state)
    except UnreadableError:
        raise
    except Exception as error:  # a broken pickle can raise nearly anything
        raise UnreadableError(f"the state is not a pickled rendezvous ({type(error).__name__})") from error
    return state  # type: ignore[no-any-return]


def encode(state: State) -> str:
    """Encodes the state in the form that torchrun's agents load."""
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=4).dump(state)
    return base64.b64encode(buffer.getvalue()).decode()


def _check_shape(state: Any) -> None:
    def is_node(node: Any) -> bool:
        return type(node) is Node and (
            [type(node.addr), type(node.pid), type(node.local_id)] == [str, int, int] and len(node.addr) < 256
        )

    def maps_nodes(mapping: Any, to: type) -> bool:
        return type(mapping) is dict and all(is_node(k) and type(v) is to for k, v in mapping.items())

    if not (
        type(state) is State
        and type(state.round) is int
        and 0 <= state.round < 2**31
        and type(state.complete) is type(state.closed) is bool
        and isinstance(state.deadline, datetime | None)
        and maps_nodes(state.participants, int)
        and maps_nodes(state.last_heartbeats, datetime)
        and all(type(nodes) is set and all(map(is_node, nodes)) for nodes in (state.wait_list, state.spares))
    ):
        raise UnreadableError("the state does not have the fields of a rendezvous")


_Load = Callable[[Any], None]


def _flat_tuple(load: _Load) -> _Load:
    """Refuses nested and wide tuples. Hashing a deep one crashes the interpreter, and a wide shared one stalls it."""

    def checked(unpickler: Any) -> None:
        load(unpickler)
        items = unpickler.stack[-1]
        if len(items) > _MAX_TUPLE or any(isinstance(item, tuple | frozenset) for item in items):
            raise UnreadableError("the state holds a nested or oversized tuple")

    return checked


def _instances_only(load: _Load) -> _Load:
    """Lets BUILD set attributes only on our own instances. On a class, it would change that class for every job."""

    def checked(unpickler: Any) -> None:
        target, fields = unpickler.stack[-2:]
        if type(target) not in _STAND_INS or type(fields) is not dict or len(fields) > 64:
            raise UnreadableError("the state sets attributes on something that is not part of a rendezvous")
        load(unpickler)

    return checked


def _opcodes() -> dict[int, _Load]:
    loads: dict[int, _Load] = dict(pickle._Unpickler.dispatch)
    for opcode in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3, pickle.FROZENSET):
        loads[opcode[0]] = _flat_tuple(loads[opcode[0]])
    loads[pickle.BUILD[0]] = _instances_only(loads[pickle.BUILD[0]])
    # These allocate whatever size they claim, or make integers that are slow to hash.
    for opcode in (pickle.BYTEARRAY8, pickle.LONG4, pickle.LONG, pickle.INT):
        del loads[opcode[0]]
    return loads


class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar = _opcodes()

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in _CLASSES:
            raise UnreadableError(f"the state refers to {module[:80]!r} {name[:80]!r}, which is not allowed")
        return _CLASSES[module, name]


class _Pickler(pickle._Pickler):
    def save_global(self: Any, obj: Any, name: str | None = None) -> None:
        """Writes a stand-in class under torch's name for it, without importing torch to check the name."""
        if obj not in _STAND_INS:
            super().save_global(obj, name)  # type: ignore[misc]
            return
        self.write(pickle.GLOBAL + f"{_TORCH}\n{_STAND_INS[obj]}\n".encode())
        self.memoize(obj)
