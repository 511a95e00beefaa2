"""Wakes a job's reconcile loop, and keeps the reasons for the debug log."""

import asyncio
from contextlib import suppress

_MOST_REASONS = 5


class Wakeups:
    """Collects wake-ups, so that any number of them between two passes lead to one pass."""

    def __init__(self) -> None:
        self._woken = asyncio.Event()
        self._reasons: list[str] = []

    def wake(self, reason: str) -> None:
        if reason not in self._reasons and len(self._reasons) < _MOST_REASONS:
            self._reasons.append(reason)
        self._woken.set()

    async def wait(self, seconds: float) -> None:
        """Waits for a wake-up, or for `seconds`. It returns at once if one has come since the last `take`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._woken.wait()

    def take(self) -> list[str]:
        """Clears the pending wake-ups, and returns the first few of their reasons."""
        reasons, self._reasons = self._reasons, []
        self._woken.clear()
        return reasons
