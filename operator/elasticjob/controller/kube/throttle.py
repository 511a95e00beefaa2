"""Shares the operator's rate limit among jobs, and stops the requests of a replica that no longer leads."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from aiolimiter import AsyncLimiter

from elasticjob.controller.kube.client import ApiError
from elasticjob.controller.settings import ApiLimit

_SLOTS = 8  # requests that may be in flight, or waiting for the rate limit


def _slots_by_method() -> dict[str, asyncio.Semaphore]:
    """Returns a semaphore for each HTTP method, so that creations held up by a webhook never block a status write."""
    return defaultdict(lambda: asyncio.Semaphore(_SLOTS))


class SharedThrottle:
    """The limits that all jobs share: the rate of writes, and the slots for requests that are not urgent."""

    def __init__(self, limit: ApiLimit, is_leading: Callable[[], bool]) -> None:
        self.writes = AsyncLimiter(limit.burst, limit.burst / limit.writes_per_second)
        self.slots = _slots_by_method()
        self.is_leading = is_leading


class JobThrottle:
    """Limits one job's requests.

    A job that has begun to train is `urgent`. It has slots of its own, so its recovery never queues behind hundreds of
    jobs that are starting.
    """

    def __init__(self, shared: SharedThrottle) -> None:
        self.urgent = False
        self._shared, self._own_slots = shared, _slots_by_method()
        self._queueing, self._opened_at = 0, 0.0

    @property
    def last_used(self) -> float:
        """The time when a request last passed, or now if one is waiting, because load is no sign of a stuck job."""
        return time.monotonic() if self._queueing else self._opened_at

    @property
    def writes_are_scarce(self) -> bool:
        """Whether half of the burst is used up, so that a write which can wait should."""
        return not self._shared.writes.has_capacity(self._shared.writes.max_rate / 2)

    def require_leadership(self) -> None:
        if not self._shared.is_leading():
            raise ApiError(0, "this replica no longer leads")

    @asynccontextmanager
    async def permit(self, method: str) -> AsyncIterator[None]:
        """Waits until a request with that method may be made, and holds its slot meanwhile."""
        async with AsyncExitStack() as slot:
            self._queueing += 1
            try:
                await slot.enter_async_context((self._own_slots if self.urgent else self._shared.slots)[method])
                if method != "GET":
                    await self._shared.writes.acquire()
            finally:
                self._queueing -= 1
                self._opened_at = time.monotonic()
            self.require_leadership()
            yield
