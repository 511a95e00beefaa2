"""Whose heartbeat has expired."""

from collections.abc import Mapping

_LEAST_GRACE = 10


def expired(silences: Mapping[str, float], timeout: float) -> list[str]:
    """The members to evict, given how long each has been silent.

    One silent member is to blame only if another was heard well after it. When all go silent together
    the likelier fault is etcd's, or the network's on the way there, and they get a grace period.
    """
    freshest = min(silences.values(), default=0.0)
    grace = max(timeout, _LEAST_GRACE)
    return [
        member
        for member, silence in silences.items()
        if silence >= timeout and (silence - freshest >= timeout / 2 or silence >= timeout + grace)
    ]
