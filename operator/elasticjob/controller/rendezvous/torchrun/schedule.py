"""When to read a Torchrun job's state again, and which readings are worth a pass over the job."""

from elasticjob.controller.rendezvous.torchrun.ledger import Ledger

_TICK = 0.4
_RESTFUL_TICK = 2 * _TICK  # a heartbeat is seen up to this late, and so is its expiry
_SHORTEST_PAUSE = 0.1  # or made-up members, each about to expire, could keep the operator reading


class Schedule:
    def __init__(self, ledger: Ledger, heartbeat_timeout: int) -> None:
        self._ledger, self._timeout, self._patience = ledger, heartbeat_timeout, heartbeat_timeout / 2
        self._announced_at = -float("inf")

    def announce(self, now: float) -> bool:
        """Whether to announce the latest reading. Mere heartbeats are announced only now and then."""
        if now - self._announced_at < self._patience and self._ledger.is_calm(self._announced_at, self._patience):
            return False
        self._announced_at = now
        return True

    def pause(self, now: float) -> float:
        """All jobs share the ticks, because waking the processor costs more than a reading does."""
        tick = _RESTFUL_TICK if self._ledger.is_calm(now - self._patience, self._patience) else _TICK
        return min(tick - now % tick, max(self._ledger.until_silent_for(self._timeout), _SHORTEST_PAUSE))
