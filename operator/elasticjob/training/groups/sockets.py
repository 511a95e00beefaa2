"""Finds and shuts down a group's sockets. gloo has no abort, but this makes its collectives fail at once."""

import os
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

_ESTABLISHED = 1  # the first field of TCP_INFO is the state


class NewSockets:
    """The sockets that this process opens from now on, among which are those of the next process group."""

    def __init__(self) -> None:
        self._old = set(_open_sockets().values())

    def leave_to(self, later: "NewSockets") -> None:
        """Disowns the sockets that the next group has opened so far, so that they outlive this one."""
        self._old = self._old | (set(_open_sockets().values()) - later._old)

    def listening_addresses(self) -> set[str]:
        return {
            _plain(end.getsockname()[0])
            for end in self._each()
            if end.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        }

    def connections(self, peers: Collection[str]) -> set[int]:
        """Returns the inodes of the connections to these addresses that neither end has closed."""
        found = set()
        for end in self._each():
            with suppress(OSError):
                is_open = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == _ESTABLISHED
                if is_open and _plain(end.getpeername()[0]) in peers:
                    found.add(os.fstat(end.fileno()).st_ino)
        return found

    def shut_down(self, peers: Collection[str]) -> None:
        """Shuts down connections to these addresses. Those to others are the script's own, and are spared."""
        for end in self._each():
            with suppress(OSError):
                if _plain(end.getpeername()[0]) in peers:
                    end.shutdown(socket.SHUT_RDWR)

    def _each(self) -> Iterator[socket.socket]:
        for descriptor, name in _open_sockets().items():
            if name not in self._old and (end := _duplicate(descriptor, name)):
                with end:
                    if end.family in (socket.AF_INET, socket.AF_INET6):
                        yield end


def _duplicate(descriptor: int, name: str) -> socket.socket | None:
    """Returns a socket object for a duplicate of the descriptor, or None if another thread has closed it."""
    try:
        duplicate = os.dup(descriptor)
    except OSError:
        return None
    if f"socket:[{os.fstat(duplicate).st_ino}]" != name:
        os.close(duplicate)
        return None
    # SOCK_NONBLOCK stops Python from changing the flags, which the duplicate shares with the original.
    return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=duplicate)


def _open_sockets() -> dict[int, str]:
    found = {}
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if (name := str(entry.readlink())).startswith("socket:"):
                found[int(entry.name)] = name
    return found


def _plain(address: str) -> str:
    return address.removeprefix("::ffff:")
