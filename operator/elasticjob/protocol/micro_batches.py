"""Deals a step's micro-batches out to fewer processes than the run has ranks.

Process p is the *home* of the virtual ranks p, p + size and so on, so the first few processes have one more than the
rest. They lend that rank's micro-batches to the others in turn. The agent follows this plan, and the operator uses it
to say which sizes pay.
"""

import itertools
from collections.abc import Iterator


def loans(full_size: int, size: int) -> Iterator[dict[int, int]]:
    """Yields, for each of a step's micro-batches in order, the borrowing process by the lending one.

    A process lends only to one that has had fewer passes so far. The borrower runs that pass after its own, so neither
    waits for the other.
    """
    lenders, borrowers, extra = range(full_size % size), range(full_size % size, size), [0] * size
    while True:
        pairs = zip(sorted(lenders, key=lambda p: -extra[p]), sorted(borrowers, key=lambda p: extra[p]), strict=False)
        lent = {lender: borrower for lender, borrower in pairs if extra[lender] > extra[borrower]}
        yield lent
        for lender in lenders:
            extra[lent.get(lender, lender)] += 1


def passes_a_step(full_size: int, size: int, accumulation: int) -> int:
    """Returns how many passes a step takes, one after another. At the full size that is the accumulation."""
    counts = [len(range(process, full_size, size)) * accumulation for process in range(size)]
    for lent in itertools.islice(loans(full_size, size), accumulation):
        for lender, borrower in lent.items():
            counts[lender] -= 1
            counts[borrower] += 1
    return max(counts)
