"""Whose state a new round goes on from. A pure rule, which every rank applies to the same offers."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Offer:
    step: int
    round: int | None = None  # None if the process is new
    dirty: bool = False
    idle_for: float | None = None  # since its last commit
    checkpoint: int | None = None  # the newest one's step; only rank 0 looks

    @property
    def standing(self) -> tuple[int, int] | None:
        """The round comes first: after a return to a checkpoint, the same step may stand for other weights."""
        return None if self.round is None or self.dirty else (self.round, self.step)


@dataclass(frozen=True)
class Choice:
    donor: int | None  # None if only a checkpoint can help
    try_checkpoint: bool  # rank 0 looks for one later than the donor's step, and donates that instead
    reached: int  # the furthest that the job is known to have come


def elect(offers: Sequence[Offer], reported_step: int) -> Choice:
    holders = [rank for rank, offer in enumerate(offers) if offer.standing]
    reached = max(reported_step, *(offer.step for offer in offers))
    checkpoint = offers[0].checkpoint
    if holders:
        donor = max(holders, key=lambda rank: (offers[rank].standing, -rank))
        return Choice(donor, checkpoint is not None and checkpoint > offers[donor].step, reached)
    untouched = (rank for rank, offer in enumerate(offers) if not offer.dirty and reached == 0)
    return Choice(next(untouched, None), True, reached)
