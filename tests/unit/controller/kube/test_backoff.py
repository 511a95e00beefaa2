import pytest

from elasticjob.controller.kube.backoff import Backoff
from elasticjob.controller.kube.client import ApiError, RefusedError


@pytest.mark.parametrize(
    ("error", "pauses"),
    [
        (ApiError(500, "down"), [0.25, 0.5, 1, 2, 4, 8, 10, 10]),
        (RefusedError("over quota"), [1, 2, 4, 8, 16, 30, 30]),
        (RefusedError.or_transient(ApiError(429, "busy", {"Retry-After": "3"})), [3, 3, 3, 3, 4, 8]),
        (ApiError(429, "busy", {"Retry-After": "3600"}), [10]),
    ],
)
def test_the_pause_doubles_up_to_a_limit_with_jitter_and_starts_again_after_a_success(error, pauses):
    backoff = Backoff()
    for _ in range(2):
        assert all(pause < backoff.after(error) <= 1.1 * pause for pause in pauses)
        backoff.reset()
