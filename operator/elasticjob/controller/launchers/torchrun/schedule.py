"""Decides when to poll a Torchrun job's state again, and which reads should trigger a pass over the job."""

from elasticjob.controller.launchers.torchrun.ledger import Ledger

_TICK = 0.4
_SLOW_TICK = 2 * _TICK  # a heartbeat is seen up to this late, and so is its expiry
_SHORTEST_PAUSE = 0.1  # or fake members, each about to expire, could keep the operator polling


class Schedule:
    """Reads a quiet job less often, so that many idle jobs cost the operator little."""

    def __init__(self, ledger: Ledger, heartbeat_timeout: int) -> None:
        self._ledger, self._timeout, self._quiet_seconds = ledger, heartbeat_timeout, heartbeat_timeout / 2
        self._reported_at = -float("inf")

    def should_report(self, now: float) -> bool:
        """Whether the latest read should trigger a pass. If only heartbeats changed, it does so only now and then."""
        if now - self._reported_at < self._quiet_seconds and self._ledger.is_steady(
            self._reported_at, self._quiet_seconds
        ):
            return False
        self._reported_at = now
        return True

    def pause(self, now: float) -> float:
        """Returns the seconds until the next poll. All jobs poll on the same ticks, as a CPU wake-up costs the most."""
        tick = _SLOW_TICK if self._ledger.is_steady(now - self._quiet_seconds, self._quiet_seconds) else _TICK
        return min(tick - now % tick, max(self._ledger.until_silent_for(self._timeout), _SHORTEST_PAUSE))
