"""Infers how many samples a rank trains on in a typical step. It does no I/O."""

import math
from collections import Counter
from collections.abc import Iterable

_LEAST_STEPS, MOST_STEPS = 6, 24


def usual_batch(counts: Iterable[float]) -> int | None:
    """Returns the sample count that at least half of the steps have, or None if there is none.

    The other steps have an epoch's last batches, or batches that were prefetched or skipped. NaN is ignored: it marks
    the step of a second optimizer on the same batch.
    """
    counts = [count for count in counts if not math.isnan(count)]
    counts = counts[len(counts) % 2 :]  # so that a short step in every two does not outnumber the whole ones
    usual = [count for count, steps in Counter(counts).items() if 2 * steps >= len(counts) >= _LEAST_STEPS]
    if not usual or math.inf in usual or (len(usual) > 1 and 0 in usual):
        return None
    return int(max(usual))
