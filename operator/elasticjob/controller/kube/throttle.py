"""What a job's every request passes through: its share of the API server, then the check that this replica leads."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from aiolimiter import AsyncLimiter

from elasticjob.controller.kube.client import ApiError
from elasticjob.controller.settings import ApiLimit

_LANE_WIDTH = 8  # requests that may be under way, or in the queue for the rate limit


class Road:
    """What all jobs share."""

    def __init__(self, limit: ApiLimit, is_leading: Callable[[], bool]) -> None:
        self.writes = AsyncLimiter(limit.burst, limit.burst / limit.writes_per_second)
        self.slow_lane = asyncio.Semaphore(_LANE_WIDTH)
        self.is_leading = is_leading


class Gate:
    """A job that has begun to train has a lane of its own, so its recovery never queues behind hundreds of starts."""

    def __init__(self, road: Road) -> None:
        self.urgent = False
        self._road, self._own_lane = road, asyncio.Semaphore(_LANE_WIDTH)
        self._queueing, self._opened_at = 0, 0.0

    @property
    def last_used(self) -> float:
        """To wait in the queue is to use it: that is load, and no sign of being stuck."""
        return time.monotonic() if self._queueing else self._opened_at

    @property
    def is_crowded(self) -> bool:
        """Then a write that can wait should."""
        return not self._road.writes.has_capacity(self._road.writes.max_rate / 2)

    def require_leadership(self) -> None:
        if not self._road.is_leading():
            raise ApiError(0, "this replica no longer leads")

    @asynccontextmanager
    async def turn(self, method: str) -> AsyncIterator[None]:
        async with AsyncExitStack() as lane:
            self._queueing += 1
            try:
                await lane.enter_async_context(self._own_lane if self.urgent else self._road.slow_lane)
                if method != "GET":
                    await self._road.writes.acquire()
            finally:
                self._queueing -= 1
                self._opened_at = time.monotonic()
            self.require_leadership()
            yield
