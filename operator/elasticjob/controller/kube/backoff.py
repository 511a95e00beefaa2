"""Works out the pause after a failure, for everything that the operator tries again."""

import random

from kubernetes.aio.utils import retry_after_seconds

from elasticjob.controller.kube.client import RefusedError

_TRANSIENT, _REFUSED = (0.25, 10), (1, 30)  # the shortest and the longest pause
_JITTER = 0.1  # so that jobs which have failed together don't all try again together


class Backoff:
    """Doubles the pause with each failure in a row.

    The `kubernetes` client's retry helpers repeat one call a few times. They don't fit here, because a job decides
    again before each try, and never gives up.
    """

    def __init__(self) -> None:
        self._pause = 0.0

    def after(self, error: Exception) -> float:
        """Returns the seconds to wait after that failure. It heeds Retry-After, up to the longest pause."""
        shortest, longest = _REFUSED if isinstance(error, RefusedError) else _TRANSIENT
        self._pause = min(max(2 * self._pause, shortest), longest)
        asked = min(retry_after_seconds(error) or 0, longest)  # a job's evictions wait meanwhile
        return max(self._pause, asked) * random.uniform(1, 1 + _JITTER)

    def reset(self) -> None:
        """Starts again from the shortest pause, after a success."""
        self._pause = 0.0
