"""Gives every rank of a new round the same state."""

import logging
from dataclasses import astuple, dataclass

import torch.distributed as dist

from elasticjob.training.errors import StateLost
from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.shards.keeper import Keeper
from elasticjob.training.storage.backends import Remote
from elasticjob.training.storage.checkpoints import Checkpoints
from elasticjob.training.sync import comparison, folder_check, matching, transfer
from elasticjob.training.sync.donor import Choice, RankReport, choose_donor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumption:
    """What a change of round cost, for the job's status."""

    steps_lost: int
    idle_for: float | None  # from the job's last commit until this began; None if no rank remembers one


def synchronize(
    replica: Replica,
    checkpoints: Checkpoints | None,
    reported_step: int,
    idle_for: float | None,
    shards: Keeper | None = None,
) -> Resumption:
    """Gives every rank the latest state: a donor's, the one that the ranks have in pieces, or else a checkpoint's.

    A rank that receives is left dirty: on a GPU, the caller has yet to learn whether all of it arrived.
    """
    shards, own_digests = shards or Keeper(replica, checkpoints), comparison.own_digests(replica)
    own = _report(replica, checkpoints, idle_for, digests.of(own_digests))
    reports = [RankReport(*fields) for fields in messages.gather(astuple(own))]
    choice = choose_donor(reports, reported_step, bool(checkpoints and not checkpoints.is_periodic))
    _compare(replica, reports, choice, own_digests)
    if checkpoints:
        _check_folder(checkpoints, reports, choice)

    in_pieces = shards.find() if any(report.is_sharded for report in reports) else None
    version = None if choice.donor is None else reports[choice.donor].version
    held = in_pieces.version.step if in_pieces else version[1] if version else None
    found = None
    if choice.try_checkpoint if held is None else held < max(choice.reached, reports[0].checkpoint or 0):
        found = messages.gather(_load(replica, checkpoints, held, choice) if dist.get_rank() == 0 else None)[0]
    name, is_loaded = found or (None, False)
    if name and not is_loaded:
        shards.resume_from_checkpoint(name)
    elif in_pieces and not name:
        shards.resume_from_memory(in_pieces)
    else:
        shards.forget()
        _copy(replica, reports, 0 if is_loaded else choice.donor, None if is_loaded else version)
    if checkpoints and name and dist.get_rank() == 0:
        checkpoints.health.saved_step, lost = replica.step, max(0, choice.reached - replica.step)
        log.warning("Resuming from %s; %d steps were lost.", checkpoints.location_of(name), lost)
    idle = [report.idle_for for report in reports if report.idle_for is not None]
    return Resumption(max(0, choice.reached - replica.step), min(idle, default=None))


def _report(replica: Replica, checkpoints: Checkpoints | None, idle_for: float | None, digest: str) -> RankReport:
    """A remote storage is not asked for its newest checkpoint, since that would hold up every change."""
    may_ask = checkpoints and dist.get_rank() == 0 and not checkpoints.shared.is_remote
    return RankReport(
        replica.step,
        replica.round,
        replica.dirty,
        idle_for,
        checkpoints.newest_step() if checkpoints and may_ask else None,
        digest,
        replica.round is None or bool(checkpoints and checkpoints.health.problem),
        bool(checkpoints),
        replica.stage,
        len(matching.candidates(replica)),
        max(replica.streamed.values(), default=None),
        replica.is_sharded,
    )


def _check_folder(checkpoints: Checkpoints, reports: list[RankReport], choice: Choice) -> None:
    """A remote storage is checked only at a job's first start. Later, an outage must not keep the job from training."""
    if isinstance(checkpoints.shared, Remote):
        if choice.reached or any(report.round is not None for report in reports):
            if dist.get_rank():  # it may not write again, and so would never find that the problem has gone
                checkpoints.health.write_problem = ""
            return
        folder_check.require_access(checkpoints.shared, checkpoints.health)
    if all(report.has_folder for report in reports) and any(report.doubts_folder for report in reports):
        folder_check.check(checkpoints)


def _copy(replica: Replica, reports: list[RankReport], donor: int | None, version: tuple[int, int, int] | None) -> None:
    """Copies the donor's state to every rank that lacks its version."""
    assert donor is not None
    lacking = {other for other, report in enumerate(reports) if version is None or report.version != version} - {donor}
    if not lacking:
        return
    common = matching.common_tensors(replica, reports, donor, lacking, version[1] if version else None)
    if dist.get_rank() == donor:
        transfer.send(replica, leave_out=common)
    elif dist.get_rank() in lacking:
        transfer.receive(replica, donor)
    else:
        transfer.relay(replica, donor)


def _compare(replica: Replica, reports: list[RankReport], choice: Choice, own_digests: dict[str, str]) -> None:
    """Names the parts that differ among the ranks which have the donor's version, or else among the new ones."""
    version = None if choice.donor is None else reports[choice.donor].version
    alike = [rank for rank, report in enumerate(reports) if report.version == version and not report.dirty]
    if len({reports[rank].digest for rank in alike}) > 1:
        rows = messages.gather(own_digests)
        comparison.note_differences(replica, [rows[rank] for rank in alike])


def _load(
    replica: Replica, checkpoints: Checkpoints | None, held: int | None, choice: Choice
) -> tuple[str, bool] | None:
    """Looks for a checkpoint of a later step than the one that is held. It returns what `Checkpoints.restore` does."""
    if checkpoints and held is None:
        if found := checkpoints.health.persistently(lambda: checkpoints.restore(replica, after=-1)):
            return found
    elif checkpoints and held is not None and (checkpoints.glance() or 0) > held:
        return checkpoints.health.persistently(lambda: checkpoints.restore(replica, after=held))
    if held is not None or choice.donor is not None:
        return None
    if checkpoints and not checkpoints.is_periodic:
        raise RuntimeError("No rank holds the state, and there is no checkpoint yet. The script has to start again.")
    remedy = "Its checkpoint_dir is empty: all nodes must share it." if checkpoints else "Give State a checkpoint_dir."
    raise StateLost(f"The job had reached step {choice.reached}, and no rank holds its state any more. {remedy}")
