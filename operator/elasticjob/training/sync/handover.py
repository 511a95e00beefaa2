"""Gives every rank of a new round the same state."""

import logging
from dataclasses import astuple, dataclass

import torch.distributed as dist

from elasticjob.training.errors import StateLost
from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.shards.manager import ShardManager
from elasticjob.training.storage.backends import Remote
from elasticjob.training.storage.checkpoints import Checkpoints
from elasticjob.training.sync import comparison, folder_check, matching
from elasticjob.training.sync.comparison import StateDiffers
from elasticjob.training.sync.donor import Choice, RankReport, choose_donor
from elasticjob.training.sync.sources import Donor, PiecesInMemory, PiecesInStorage, StateSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HandoverCost:
    """What a change of round cost, for the job's status."""

    steps_lost: int
    idle_for: float | None  # from the job's last commit until this began; None if no rank remembers one


def synchronize(
    replica: Replica,
    checkpoints: Checkpoints | None,
    reported_step: int,
    idle_for: float | None,
    shards: ShardManager | None = None,
) -> HandoverCost:
    """Gives every rank the latest state, from a donor, from the pieces in memory, or else from a checkpoint.

    A rank that receives is left dirty: on a GPU, the caller has yet to verify that all of it arrived. All ranks raise
    `StateDiffers` if one rank's copy would overwrite another that differs.
    """
    shards, own_digests = shards or ShardManager(replica, checkpoints), comparison.own_digests(replica)
    own = _report(replica, checkpoints, idle_for, digests.of(own_digests))
    reports = [RankReport(*fields) for fields in messages.gather(astuple(own))]
    choice = choose_donor(reports, reported_step, bool(checkpoints and not checkpoints.is_periodic))
    version = None if choice.donor is None else reports[choice.donor].version
    keeps_every_copy = version is not None and all(r.version == version and not r.has_moved for r in reports)
    if version and not keeps_every_copy:
        _require_alike_holders(replica, reports, version, own_digests)
    if checkpoints:
        _check_folder(checkpoints, reports, choice)

    in_pieces = shards.find() if any(report.is_sharded for report in reports) else None
    held = in_pieces.version.step if in_pieces else version[1] if version else None
    found = None
    if choice.try_checkpoint if held is None else held < max(choice.reached, reports[0].checkpoint or 0):
        found = messages.gather(_load(replica, checkpoints, held, choice) if dist.get_rank() == 0 else None)[0]
    name, is_loaded = found or (None, False)
    source: StateSource
    if name:
        source = Donor(0, None, reports) if is_loaded else PiecesInStorage(name)
    elif in_pieces:
        source = PiecesInMemory(in_pieces)
    else:
        assert choice.donor is not None
        source = Donor(choice.donor, version, reports)
        if not version:
            _require_alike_start(reports, own_digests)
    source.load(replica, shards)
    if name or not keeps_every_copy:
        _require_alike_source(replica)
    replica.place = dist.get_rank(), dist.get_world_size()
    if checkpoints and name and dist.get_rank() == 0:
        checkpoints.health.saved_step, lost = replica.step, max(0, choice.reached - replica.step)
        log.warning("Resuming from %s; %d steps were lost.", checkpoints.location_of(name), lost)
    idle = [report.idle_for for report in reports if report.idle_for is not None]
    return HandoverCost(max(0, choice.reached - replica.step), min(idle, default=None))


def _report(replica: Replica, checkpoints: Checkpoints | None, idle_for: float | None, digest: str) -> RankReport:
    """Returns this rank's report. It does not list remote storage, since that would delay every change."""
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
        replica.is_sharded,
        sorted(replica.differing),
        replica.place != (dist.get_rank(), dist.get_world_size()),
    )


def _check_folder(checkpoints: Checkpoints, reports: list[RankReport], choice: Choice) -> None:
    """Checks the checkpoint folder. Remote storage is checked only at first start, so an outage can't stop training."""
    if isinstance(checkpoints.shared, Remote):
        if choice.reached or any(report.round is not None for report in reports):
            if dist.get_rank():  # it may not write again, and so would never find that the problem has gone
                checkpoints.health.write_problem = ""
            return
        checkpoints.health.require_access()
    is_doubted = checkpoints.must_be_shared and any(report.doubts_folder for report in reports)
    if is_doubted and all(report.has_folder for report in reports):
        folder_check.check(checkpoints)


def _require_alike_holders(
    replica: Replica, reports: list[RankReport], version: tuple[int, int, int], own_digests: dict[str, str]
) -> None:
    """Raises if the holders of that version differ, or differed at their last check from a rank that has gone."""
    holders = [rank for rank, report in enumerate(reports) if report.version == version]
    parts = _differences(reports, holders, own_digests).union(*(reports[rank].differing for rank in holders))
    if len(holders) > 1:
        parts |= comparison.differing_tensors(replica, holders)
    if parts:
        replica.note_differing("digests", parts)
        raise StateDiffers(parts, f"The change of nodes at step {version[1]} would lose some ranks' copies.")


def _require_alike_start(reports: list[RankReport], own_digests: dict[str, str]) -> None:
    """Raises if ranks that start together have been given different values."""
    if parts := _differences(reports, [rank for rank, r in enumerate(reports) if not r.dirty], own_digests):
        raise StateDiffers(parts, "All ranks would start from the first one's copy.")


def _require_alike_source(replica: Replica) -> None:
    """Raises if the state that the ranks have just taken on is one rank's copy of parts that differed."""
    if replica.differing and replica.step != replica.overwrite_differences_at:
        raise StateDiffers(
            replica.differing,
            f"The state of step {replica.step} has one rank's copy of them, and overwrite_differences_at="
            f"{replica.step} lets a State go on from that.",
        )
    replica.positions = replica.positions | {"differing": {}}


def _differences(reports: list[RankReport], ranks: list[int], own_digests: dict[str, str]) -> set[str]:
    """Returns the parts whose digests differ among those ranks."""
    if len({reports[rank].digest for rank in ranks}) < 2:
        return set()
    rows = messages.gather(own_digests)
    return comparison.differences([rows[rank] for rank in ranks])


def _load(
    replica: Replica, checkpoints: Checkpoints | None, held: int | None, choice: Choice
) -> tuple[str, bool] | None:
    """Looks for a checkpoint after step `held`, and returns what `Checkpoints.restore` does.

    Raises if no state is left.
    """
    if checkpoints and held is None:
        if found := checkpoints.health.persistently(lambda: checkpoints.restore(replica, -1, choice.reached > 0)):
            return found
    elif checkpoints and held is not None and (checkpoints.latest_step_or_none() or 0) > held:
        return checkpoints.health.persistently(lambda: checkpoints.restore(replica, held, True))
    if held is not None or choice.donor is not None:
        return None
    if checkpoints and not checkpoints.is_periodic:
        raise RuntimeError("No rank holds the state, and there is no checkpoint yet. The script has to start again.")
    remedy = "Its checkpoint_dir is empty: all nodes must share it." if checkpoints else "Give State a checkpoint_dir."
    raise StateLost(f"The job had reached step {choice.reached}, and no rank holds its state any more. {remedy}")
