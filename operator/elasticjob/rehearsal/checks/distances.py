"""Measures the distance between two fingerprints (samples of tensor values). Values that either lacks are ignored."""

import math
from typing import cast

from elasticjob.protocol.recording import Fingerprint


def between(one: Fingerprint, other: Fingerprint) -> float:
    """Returns the root mean square difference, or infinity if they have no position in common."""
    pairs = [(a, b) for a, b in zip(one, other, strict=False) if a is not None and b is not None]
    return math.dist(*zip(*pairs, strict=True)) / math.sqrt(len(pairs)) if pairs else math.inf


def gap(one: Fingerprint, other: Fingerprint) -> float:
    """Returns the root mean square difference, which is 0 with no position in common, and infinite for a NaN."""
    distance = between(one, other) if _known(one, other) else 0
    return math.inf if math.isnan(distance) else distance


def is_near(one: Fingerprint, other: Fingerprint, share: float) -> bool:
    """Whether they differ by at most that fraction of the second's size. Also True if they share no position."""
    distance = between(one, other)
    is_close = math.isfinite(distance) and distance <= share * between(other, [0.0] * len(other))
    return is_close or one == other or not _known(one, other)


def drift(start: Fingerprint, wanted: Fingerprint, found: Fingerprint) -> float:
    """Returns the distance from `found` to `wanted`, as a fraction of how far `wanted` has moved from `start`.

    It is the upper quartile over the weights, so it describes a model as a whole and says nothing of a single tensor.
    """
    return _upper_quartile([abs(f - w) / abs(w - s) for s, w, f in _known(start, wanted, found) if w != s])


def resolution(start: Fingerprint, wanted: Fingerprint, epsilon: float) -> float:
    """Returns the drift that an error of one unit in the last place of each weight would give."""
    return drift(start, wanted, [value and value * (1 + epsilon) for value in wanted])


def deviation(wanted: Fingerprint, found: Fingerprint) -> float:
    """Returns the upper quartile of the differences in one tensor, relative to its RMS. Equal infinities match."""
    known = _known(wanted, found)
    finite = [value for pair in known for value in pair if math.isfinite(value)]
    usual = math.hypot(*finite) / math.sqrt(len(finite) or 1) or 1
    return _upper_quartile([0 if repr(w) == repr(f) else abs(f - w) / usual for w, f in known])


def _known(*fingerprints: Fingerprint) -> list[tuple[float, ...]]:
    return cast(list[tuple[float, ...]], [values for values in zip(*fingerprints, strict=False) if None not in values])


def _upper_quartile(shares: list[float]) -> float:
    return math.inf if any(map(math.isnan, shares)) else sorted(shares or [0])[3 * len(shares) // 4]
