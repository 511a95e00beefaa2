"""A step's micro-batches are dealt out evenly, and no process waits for long."""

import itertools

import pytest

from elasticjob.api.efficiency import passes_a_step
from elasticjob.training.frameworks.virtual.loans import loans

SIZES = [(full, size) for full in range(1, 25) for size in range(1, full + 1)]


def duration(full, size, accumulation):
    """Plays a step in which each pass takes 1. A loan is sent at the start of a micro-batch, and awaited at its end."""
    times = [0] * size
    for lent in itertools.islice(loans(full, size), accumulation):
        ends = [time + len(range(process, full, size)) - (process in lent) for process, time in enumerate(times)]
        for lender, borrower in lent.items():
            ends[borrower] = max(ends[borrower], times[lender]) + 1
            ends[lender] = max(ends[lender], ends[borrower])
        times = ends
    return max(times)


@pytest.mark.parametrize(
    ("full", "size", "accumulation", "passes"), [(8, 7, 4, 5), (3, 2, 2, 3), (8, 5, 4, 7), (8, 7, 1, 2), (8, 8, 4, 4)]
)
def test_a_step_takes_these_many_passes(full, size, accumulation, passes):
    assert duration(full, size, accumulation) == passes


@pytest.mark.parametrize("accumulation", [1, 2, 3, 4, 7, 16])
def test_a_step_takes_as_long_as_an_even_share_of_its_passes(accumulation):
    for full, size in SIZES:
        assert duration(full, size, accumulation) == passes_a_step(full, size, accumulation), (full, size)
