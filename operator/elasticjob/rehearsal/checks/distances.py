"""How far two fingerprints are apart. Values that either of them lacks are left out."""

import math
from typing import cast

from elasticjob.protocol.recording import Fingerprint


def between(one: Fingerprint, other: Fingerprint) -> float:
    """The root of the mean square. It is infinite if they have nothing in common."""
    pairs = [(a, b) for a, b in zip(one, other, strict=False) if a is not None and b is not None]
    return math.dist(*zip(*pairs, strict=True)) / math.sqrt(len(pairs)) if pairs else math.inf


def is_near(one: Fingerprint, other: Fingerprint, share: float) -> bool:
    """Whether they differ by no more than that share of the second."""
    distance = between(one, other)
    return one == other or math.isinf(distance) or distance <= share * between(other, [0.0] * len(other))


def drift(start: Fingerprint, wanted: Fingerprint, found: Fingerprint) -> float:
    """How far the weights have ended from the wanted ones, as a share of how far those have moved from the start.

    It is the upper quartile over the weights, because Adam blows rounding up in the few whose true gradient is zero.
    """
    return _upper_quartile([abs(f - w) / abs(w - s) for s, w, f in _known(start, wanted, found) if w != s])


def resolution(start: Fingerprint, wanted: Fingerprint, epsilon: float) -> float:
    """The drift that one unit in the last place of each weight would be."""
    return drift(start, wanted, [value and value * (1 + epsilon) for value in wanted])


def deviation(wanted: Fingerprint, found: Fingerprint) -> float:
    """The upper quartile of the differences in one tensor, as a share of its usual value. Infinities may be equal."""
    known = _known(wanted, found)
    finite = [value for pair in known for value in pair if math.isfinite(value)]
    usual = math.hypot(*finite) / math.sqrt(len(finite) or 1) or 1
    return _upper_quartile([0 if repr(w) == repr(f) else abs(f - w) / usual for w, f in known])


def _known(*fingerprints: Fingerprint) -> list[tuple[float, ...]]:
    return cast(list[tuple[float, ...]], [values for values in zip(*fingerprints, strict=False) if None not in values])


def _upper_quartile(shares: list[float]) -> float:
    return math.inf if any(map(math.isnan, shares)) else sorted(shares or [0])[3 * len(shares) // 4]
