"""Decides which peers to probe, and when one counts as lost. It does no I/O, and reads no clock."""

import zlib
from collections.abc import Container, Sequence
from itertools import islice

_PROBES_IN_A_THRESHOLD = 4
_SWEPT_AT_ONCE = 4
_MOST_WATCHED = 12
_HALF_LIFE = 120  # of what a late answer has added to a peer's threshold


class PeerTracker:
    """Tracks a few of the round's members, however many there are.

    It always watches its neighbours, so that every member has several witnesses. When asked to, it also sweeps
    through the others, a few at a time, to find a broken link between any two.
    """

    def __init__(self, pod: str, heartbeat_timeout: float) -> None:
        self._pod, self._longest = pod, heartbeat_timeout
        self._shortest = max(0.5, 0.08 * heartbeat_timeout)
        self.interval = self._shortest / _PROBES_IN_A_THRESHOLD
        self._silence: dict[str, float] = {}  # by watched peer
        self._worst_delay: dict[str, float] = {}
        self._refused: set[str] = set()
        self.set_members(())

    def set_members(self, members: Sequence[str]) -> None:
        """Sets the latest round's pods. A pod outside the round probes some too, to know whether it could join."""
        size = len(members)
        if self._pod in members:
            place, offsets = members.index(self._pod), (1, -1, size // 2)
        else:
            place, offsets = zlib.crc32(self._pod.encode()) % (size or 1), (0, size // 3, 2 * size // 3)
        self._neighbours = {members[(place + offset) % size] for offset in offsets if size} - {self._pod}
        self._others = [
            pod for pod in (*members[place:], *members[:place]) if pod not in {self._pod, *self._neighbours}
        ]
        self._next = 0
        kept = self._neighbours | set(self.lost).intersection(members)
        # A lost peer that is left out gets no chance to answer late. If it comes back, that was a false alarm too.
        self._worst_delay |= {peer: self.threshold(peer) for peer in set(self.lost) - kept}
        self.untried = self._neighbours - self._silence.keys()
        self._silence = {peer: self._silence.get(peer, 0.0) for peer in kept}
        self._worst_delay = {peer: delay for peer, delay in self._worst_delay.items() if 2 * delay > self._shortest}
        self._refused &= kept

    @property
    def lost(self) -> tuple[str, ...]:
        silent = {peer for peer, silence in self._silence.items() if silence >= self.threshold(peer)}
        return tuple(sorted(silent | self._refused))

    def threshold(self, peer: str) -> float:
        """Returns how long a peer may be silent before it counts as lost.

        That is twice its worst recent delay, within bounds, so each false alarm doubles it.
        """
        return min(max(self._shortest, 2 * self._worst_delay.get(peer, 0)), self._longest)

    def upcoming(self, count: int, sweeping: bool) -> list[str]:
        """Returns the peers whose addresses are needed soon: the watched ones, and the next `count` of a sweep."""
        return [*self._silence, *(self._others[self._next : self._next + count] if sweeping else ())]

    def tick(self, elapsed: float, located: Container[str], sweeping: bool) -> list[str]:
        """Advances the timers, and returns the peers to probe now.

        A peer that is not in `located` has no known address, so it is not probed and its silence does not count.
        """
        elapsed = min(elapsed, 2 * self.interval)  # if this process was held up, its peers could not answer it
        for peer in self._silence:
            self._silence[peer] += elapsed if peer in located else 0
        self._worst_delay = {peer: d * 0.5 ** (elapsed / _HALF_LIFE) for peer, d in self._worst_delay.items()}
        self.untried.difference_update(self.lost)
        if sweeping:
            self._sweep(located)
        return [peer for peer in self._silence if peer in located]

    def answered(self, peer: str) -> None:
        if peer not in self._silence:
            return
        delay = min(self._silence[peer], self.threshold(peer))
        self._refused.discard(peer)
        self.untried.discard(peer)
        if peer in self._neighbours:
            self._silence[peer], self._worst_delay[peer] = 0.0, max(delay, self._worst_delay.get(peer, 0))
        else:
            del self._silence[peer]

    def refused(self, peer: str) -> None:
        """Marks a peer as lost at once, because a refused connection means that its agent is gone."""
        if peer in self._silence:
            self._refused.add(peer)

    def _sweep(self, located: Container[str]) -> None:
        room = min(_SWEPT_AT_ONCE, _MOST_WATCHED - len(self._silence))
        for peer in islice(self._others, self._next, self._next + max(0, room)):
            if peer not in located:
                return
            self._silence.setdefault(peer, 0.0)
            self._next = (self._next + 1) % len(self._others)
