"""Deals a step's micro-batches out to fewer processes than the run has ranks.

Process p is the *home* of the virtual ranks p, p + size and so on, so the first few processes have one more than the
rest. They lend that rank's micro-batches to the others in turn, so that a step takes an even share of its passes.
"""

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
