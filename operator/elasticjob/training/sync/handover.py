"""Gives every rank of a new round the same state."""

import logging
from dataclasses import astuple, dataclass

import torch.distributed as dist

from elasticjob.training.errors import StateLost
from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests
from elasticjob.training.model_state.checkpoints import Checkpoints
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.sync import comparison, folder_check, matching, transfer
from elasticjob.training.sync.donor import Choice, RankReport, choose_donor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumption:
    """What a change of round cost, for the job's status."""

    steps_lost: int
    idle_for: float | None  # from the job's last commit until this began; None if no rank remembers one


def synchronize(
    replica: Replica, checkpoints: Checkpoints | None, reported_step: int, idle_for: float | None
) -> Resumption:
    """Copies the donor's state, or else a checkpoint's, to every rank that lacks it.

    A rank that receives is left dirty: on a GPU, the caller has yet to learn whether all of it arrived.
    """
    rank = dist.get_rank()
    newest = checkpoints.newest_step() if checkpoints and rank == 0 else None
    own_digests = comparison.own_digests(replica)
    doubts = replica.round is None or bool(checkpoints and (checkpoints.write_problem or checkpoints.sharing_problem))
    own = RankReport(
        replica.step,
        replica.round,
        replica.dirty,
        idle_for,
        newest,
        digests.of(own_digests),
        doubts,
        bool(checkpoints),
        replica.stage,
        len(matching.candidates(replica)),
        max(replica.streamed.values(), default=None),
    )
    reports = [RankReport(*fields) for fields in messages.gather(astuple(own))]
    choice = choose_donor(reports, reported_step, bool(checkpoints and not checkpoints.is_periodic))
    _compare(replica, reports, choice, own_digests)
    if checkpoints and all(r.has_folder for r in reports) and any(r.doubts_folder for r in reports):
        folder_check.check(checkpoints)

    loaded = False
    if choice.try_checkpoint:
        outcome = _load(replica, checkpoints, reports, choice) if rank == 0 else False
        loaded = messages.gather(outcome)[0]
    donor = 0 if loaded else choice.donor
    assert donor is not None
    version = None if loaded else reports[donor].version
    lacking = {other for other, report in enumerate(reports) if version is None or report.version != version} - {donor}
    step = version[1] if version else None
    common = matching.common_tensors(replica, reports, donor, lacking, step) if lacking else []
    if rank == donor and lacking:
        transfer.send(replica, leave_out=common)
    elif rank in lacking:
        transfer.receive(replica, donor)
    elif lacking:
        transfer.relay(replica, donor)
    idle = [report.idle_for for report in reports if report.idle_for is not None]
    return Resumption(max(0, choice.reached - replica.step), min(idle, default=None))


def _compare(replica: Replica, reports: list[RankReport], choice: Choice, own_digests: dict[str, str]) -> None:
    """Names the parts that differ among the ranks which have the donor's version, or else among the new ones."""
    version = None if choice.donor is None else reports[choice.donor].version
    alike = [rank for rank, report in enumerate(reports) if report.version == version and not report.dirty]
    if len({reports[rank].digest for rank in alike}) > 1:
        rows = messages.gather(own_digests)
        comparison.note_differences(replica, [rows[rank] for rank in alike])


def _load(replica: Replica, checkpoints: Checkpoints | None, reports: list[RankReport], choice: Choice) -> bool:
    """Loads a checkpoint if one is newer than the donor's state, and says whether it did."""
    held = None if choice.donor is None else reports[choice.donor].version
    if checkpoints and (path := checkpoints.restore(replica, after=held[1] if held else -1)):
        checkpoints.saved_step = replica.step
        log.warning("Resuming from %s; %d steps were lost.", path, max(0, choice.reached - replica.step))
        return True
    if choice.donor is None and checkpoints and not checkpoints.is_periodic:
        raise RuntimeError("No rank holds the state, and there is no checkpoint yet. The script has to start again.")
    if choice.donor is None:
        remedy = (
            "Its checkpoint_dir is empty: all nodes must share it." if checkpoints else "Give State a checkpoint_dir."
        )
        raise StateLost(f"The job had reached step {choice.reached}, and no rank holds its state any more. {remedy}")
    return False
