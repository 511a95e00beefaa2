"""Copies each piece to a second holder, every few commits.

A rank holds its own piece and its neighbour's as of the last *refresh*, and must keep both until the next refresh has
ended on all ranks. Copying its own shards first would make that four pieces. But the shards don't change between a
commit and the next optimizer step, so the neighbour copies the live ones in the background. The ranks *settle* the
refresh just before the optimizer steps: they free the old pieces, and only then copy their own.
"""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch.distributed as dist

from elasticjob.training.errors import Interrupted
from elasticjob.training.groups import messages
from elasticjob.training.groups.group import Group
from elasticjob.training.model_state import sharding
from elasticjob.training.model_state.pieces import COMMON, Piece, Version
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.model_state.samples import Sample
from elasticjob.training.shards import capture, layout
from elasticjob.training.shards.peers import MEMBER_PATIENCE, Peer
from elasticjob.training.shards.store import Address, PieceStore

log = logging.getLogger(__name__)


@dataclass
class _Refresh:
    own: Piece
    sample: Sample
    checksums: dict[int, int] = field(default_factory=dict)  # of the pieces that this rank is to copy
    is_to_be_saved: bool = False
    copier: threading.Thread | None = None
    copied: dict[int, Piece] = field(default_factory=dict)


class Copies:
    """One rank's part in the refreshes. All ranks must call each method at the same points."""

    def __init__(
        self,
        replica: Replica,
        store: PieceStore,
        offsets: sharding.Offsets,
        name: str,
        members: Sequence[layout.RankLayout],
        addresses: Sequence[Address],
        group: Group | None,
    ) -> None:
        """Without a group nothing is copied, and a refresh serves only for a checkpoint."""
        self._replica, self._store, self._offsets, self._name = replica, store, offsets, name
        self._addresses, self._group, self._numbers = addresses, group, layout.piece_numbers(members)
        rank, self._needs = dist.get_rank(), (COMMON, *sorted(set(self._numbers)))
        self._number = self._numbers[rank]
        self.duties = {*[COMMON] * (rank == 0), *[rank] * (rank == self._number)}  # the pieces that it writes
        self._to_copy = [number for number, copier in layout.copiers(members).items() if copier == rank and addresses]
        self._refresh: _Refresh | None = None
        self._settles_at_once = False
        self.began_at = replica.step
        self.due_at = replica.step  # the step of the next refresh

    def take(self) -> tuple[Piece, Piece]:
        """Captures the common piece and this rank's piece at the current commit."""
        version = Version(self._replica.round or 0, self._replica.step, self._name, self._needs)
        return capture.take(self._replica, self._offsets, version, self._number)

    def begin(self, lag: int, wants_checkpoint: bool, is_writing: bool) -> bool:
        """Begins a refresh at a commit. Returns whether it must be settled at once.

        The next one is due after the longest `lag` of any rank.
        """
        common, own = self.take()
        self._refresh = refresh = _Refresh(own, Sample(own.tensors))
        refresh.sample.take()
        self._store.put([common, own])
        checksum = own.checksum() if self._addresses else 0
        sums, lags, wants, writes = zip(*messages.gather([checksum, lag, wants_checkpoint, is_writing]), strict=True)
        are_alike = all(sums[rank] == sums[number] for rank, number in enumerate(self._numbers))
        self._replica.note_differing("shards", [] if are_alike else ["the replicas of a shard"])
        common.contents.outline["differing"] = self._replica.positions["differing"]
        refresh.checksums = {number: sums[number] for number in self._to_copy}
        refresh.is_to_be_saved = any(wants) and not any(writes)
        if self._group:
            refresh.copier = self._group.scope.start("copy", lambda: self._copy(refresh))
        self.due_at = own.version.step + max(lags)
        return self._settles_at_once

    def settle(self) -> list[Piece] | None:
        """Finishes the refresh in progress, if any. Returns the pieces to write if a checkpoint is due."""
        if not (refresh := self._refresh):
            return None
        while refresh.copier and refresh.copier.is_alive():
            refresh.copier.join(0.05)
            self._check()
        version = refresh.own.version
        if not self._have_all_copied(refresh):
            self._copy(refresh)  # the script may have swapped other weights in for a while, as for an evaluation
            if not self._have_all_copied(refresh):
                self._give_up(version)
                return None
        self._store.keep(lambda piece: piece.version == version)
        if self._addresses or refresh.is_to_be_saved:
            self._store.put([refresh.own.on_host(is_copy=True)])
        self._refresh = None
        self._store.facts.copied, self._store.facts.peers = version, set(self._addresses)
        to_write = [piece for piece in self._store.of(version) if piece.number in self.duties]
        if not self._addresses:
            self._store.keep(lambda _: False)
        return to_write if refresh.is_to_be_saved else None

    def end(self) -> None:
        """Drops an unfinished refresh's own piece at the end of the round, as the live shards may have changed."""
        if refresh := self._refresh:
            self._store.keep(lambda piece: piece is not refresh.own)

    def _check(self) -> None:
        assert self._group
        self._group.interrupt_if_aborted()

    def _copy(self, refresh: _Refresh) -> None:
        for number in refresh.checksums.keys() - refresh.copied.keys():
            with suppress(OSError, Interrupted):
                piece = Peer(self._addresses[number], MEMBER_PATIENCE, self._check).copy(refresh.own.version, number)
                if piece.checksum() == refresh.checksums[number]:
                    refresh.copied[number] = piece
                    self._store.put([piece])

    def _have_all_copied(self, refresh: _Refresh) -> bool:
        return all(messages.gather(len(refresh.copied) == len(refresh.checksums) and refresh.sample.is_unchanged()))

    def _give_up(self, version: Version) -> None:
        """Discards a failed refresh. From the next commit on, refreshes block training. Raises if they already do."""
        self._store.keep(lambda piece: piece.version != version)
        if self._settles_at_once:
            raise dist.DistNetworkError("Some rank can't copy its neighbour's shards. Are all ports open between pods?")
        log.warning("The script changes weights before its optimizer does, so training will wait for each copy.")
        self._refresh, self._settles_at_once, self.due_at = None, True, 0
