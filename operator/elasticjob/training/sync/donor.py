"""Chooses the donor, the rank whose state a new round resumes from. Every rank computes this from the same reports."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RankReport:
    """What one rank tells the others about its copy of the state, as a round begins."""

    step: int
    round: int | None = None  # None if the process is new
    dirty: bool = False
    idle_for: float | None = None  # since its last commit
    checkpoint: int | None = None  # the newest one's step; only rank 0 looks
    digest: str = ""  # of its parts, to be compared with others of the same version
    doubts_folder: bool = False  # it has not confirmed that the checkpoint folder works
    has_folder: bool = False  # a script may give only rank 0 one
    stage: int = 0
    candidates: int = 0  # how many parameters `matching` would compare
    is_sharded: bool = False
    differing: Sequence[str] = ()  # the parts that it knows to differ between ranks
    has_moved: bool = False  # its rank or the world size has changed since its last hand-over

    @property
    def version(self) -> tuple[int, int, int] | None:
        """The key by which copies of the state are ordered, or None if this rank is not a holder.

        The round comes first: after a return to a checkpoint, the same step may stand for other weights.
        """
        return None if self.round is None or self.dirty else (self.round, self.step, self.stage)


@dataclass(frozen=True)
class Choice:
    """Where a round's state comes from."""

    donor: int | None  # None if only a checkpoint can help
    try_checkpoint: bool  # rank 0 looks for one later than the donor's step, and donates that instead
    reached: int  # the furthest that the job is known to have come


def choose_donor(reports: Sequence[RankReport], reported_step: int, may_start_afresh: bool = False) -> Choice:
    """Picks the holder that is furthest ahead.

    Before the first step, or if the job may start afresh, any rank that is not dirty will do.
    """
    holders = [rank for rank, report in enumerate(reports) if report.version]
    latest = max(report.round or 0 for report in reports)  # an earlier round's lost steps have been counted already
    reached = max(reported_step, *(report.step for report in reports if (report.round or 0) == latest))
    checkpoint = reports[0].checkpoint
    if holders:
        donor = max(holders, key=lambda rank: (reports[rank].version, -rank))
        return Choice(donor, checkpoint is not None and checkpoint > reports[donor].step, reached)
    untouched = (rank for rank, report in enumerate(reports) if not report.dirty and (may_start_afresh or not reached))
    return Choice(next(untouched, None), True, reached)
