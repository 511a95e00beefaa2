"""Works out how many samples a rank trains on in a usual step. It is given the counts, and does no I/O."""

import math
from collections import Counter
from collections.abc import Iterable

_LEAST_STEPS, MOST_STEPS = 6, 24


def usual_batch(counts: Iterable[float]) -> int | None:
    """The count that at least half of the steps have, or None if there is none. NaN stands for no step of its own.

    The other steps are those with an epoch's last batches, or with batches that were read ahead or skipped.
    """
    counts = [count for count in counts if not math.isnan(count)]
    counts = counts[len(counts) % 2 :]  # so that a short step in every two does not outnumber the whole ones
    usual = [count for count, steps in Counter(counts).items() if 2 * steps >= len(counts) >= _LEAST_STEPS]
    if not usual or math.inf in usual or (len(usual) > 1 and 0 in usual):
        return None
    return int(max(usual))
