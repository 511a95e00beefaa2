"""Probes peers, and answers their probes.

A probe is a TCP connection, because that is what training needs. The agent that accepts it sends its pod's name and
hangs up. It reads nothing and keeps nothing, so whatever else connects to that port can have no effect.
"""

import errno
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from elasticjob.agent.peers.tracker import PeerTracker

_SWEEP_AFTER = 1  # seconds of a round without a step
_LOCATED_AHEAD = 16
_TICKS_TO_ANSWER = 4
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # or each probe would leave a socket in TIME_WAIT


class Directory(Protocol):
    """Gives the prober the round's members and their addresses."""

    @property
    def members(self) -> Sequence[str]: ...

    def locate(self, pods: Sequence[str]) -> Mapping[str, tuple[str, int] | None]: ...


class _Probe(NamedTuple):
    peer: str
    sent_at: float


class Prober:
    """Runs a `PeerTracker` on real sockets, in a thread of the agent's process, which training can't hold up."""

    def __init__(
        self,
        pod: str,
        host: str,
        heartbeat_timeout: int,
        directory: Directory,
        on_lost: Callable[[tuple[str, ...]], None],
    ) -> None:
        self._pod, self._directory, self._on_lost = pod, directory, on_lost
        self._tracker = PeerTracker(pod, heartbeat_timeout)
        self._members: Sequence[str] = ()
        self._tried: Sequence[str] = ()  # the members, once every neighbour among them has answered or is lost
        self._stepped_at: float | None = None
        self._closing = False
        self._family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=self._family, backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        self._woken, self._waker = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        for end in (self._listener, self._woken, self._waker):
            end.setblocking(False)
        for end in (self._listener, self._woken):
            self._selector.register(end, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="elasticjob-prober", daemon=True)
        self._thread.start()

    @property
    def has_tried_the_members(self) -> bool:
        return self._tried == self._directory.members

    def note_step(self, in_round: bool = True) -> None:
        """Records that a round has begun, stepped or ended. While a round makes no steps, more peers are probed."""
        self._stepped_at = time.monotonic() if in_round else None

    def probe_now(self) -> None:
        with suppress(OSError):
            self._waker.send(b"!")

    def close(self) -> None:
        self._closing = True
        self.probe_now()
        self._thread.join()

    def _run(self) -> None:
        ticked_at, is_woken, reported = time.monotonic(), False, tuple[str, ...]()
        while not self._closing:
            now = time.monotonic()
            if is_woken or now >= ticked_at + self._tracker.interval:
                self._tick(now, now - ticked_at)
                ticked_at = now
            if (lost := self._tracker.lost) != reported:
                self._on_lost(reported := lost)
            if not self._tracker.untried:
                self._tried = self._members
            is_woken = self._handle_sockets(ticked_at + self._tracker.interval - now)
        for key in list(self._selector.get_map().values()):
            self._forget(key.fileobj)
        self._selector.close()
        self._waker.close()

    def _tick(self, now: float, elapsed: float) -> None:
        if self._members != (members := self._directory.members):
            self._members = members
            self._tracker.set_members(members)
        for key in list(self._selector.get_map().values()):
            if key.data and now - key.data.sent_at > _TICKS_TO_ANSWER * self._tracker.interval:
                self._forget(key.fileobj)
        stepped_at = self._stepped_at
        sweeping = stepped_at is not None and now - stepped_at > _SWEEP_AFTER
        addresses = self._directory.locate(self._tracker.upcoming(_LOCATED_AHEAD, sweeping))
        for peer in self._tracker.tick(elapsed, addresses, sweeping):
            if address := addresses[peer]:
                self._send(_Probe(peer, now), address)
            else:
                self._tracker.answered(peer)  # it has no registration, which the operator sees for itself

    def _send(self, probe: _Probe, address: tuple[str, int]) -> None:
        with suppress(OSError):  # as with no route: it is then simply unanswered
            end = socket.socket(self._family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self._selector.register(end, selectors.EVENT_READ, probe)
            if end.connect_ex(address) == errno.ECONNREFUSED:
                self._tracker.refused(probe.peer)

    def _handle_sockets(self, timeout: float) -> bool:
        """Waits for sockets and serves them. Returns whether `probe_now` was called."""
        is_woken = False
        for key, _ in self._selector.select(timeout):
            if key.fileobj is self._woken:
                is_woken = bool(self._woken.recv(4096))
            elif key.fileobj is self._listener:
                with suppress(OSError), self._listener.accept()[0] as caller:
                    caller.send(self._pod.encode())
            else:
                self._read_answer(key.fileobj, key.data.peer)
        return is_woken

    def _read_answer(self, end: object, peer: str) -> None:
        assert isinstance(end, socket.socket)
        with suppress(OSError):
            try:
                if end.recv(256) == peer.encode():  # its address may be another pod's by now
                    self._tracker.answered(peer)
            except ConnectionRefusedError:
                self._tracker.refused(peer)
        self._forget(end)

    def _forget(self, end: object) -> None:
        assert isinstance(end, socket.socket)
        self._selector.unregister(end)
        end.close()
