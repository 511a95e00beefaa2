"""How far two fingerprints are apart. Values that either of them lacks are left out."""

import math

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
    triples = zip(start, wanted, found, strict=False)
    known = [(s, w, f) for s, w, f in triples if s is not None and w is not None and f is not None]
    shares = [abs(f - w) / abs(w - s) for s, w, f in known if w != s]
    return math.inf if any(map(math.isnan, shares)) else sorted(shares or [0])[3 * len(shares) // 4]
