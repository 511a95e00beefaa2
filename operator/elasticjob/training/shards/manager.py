"""Manages one process's sharded state across rounds."""

import gc
import logging
import math
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from elasticjob.protocol.environment import MACHINE_VARIABLE
from elasticjob.training.errors import StartAgain, Torn
from elasticjob.training.groups import messages
from elasticjob.training.groups.group import Group
from elasticjob.training.model_state import sharding, slots
from elasticjob.training.model_state.pieces import COMMON, Piece, Source, Version
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.shards import attaching, capture, filling, leaving, survey
from elasticjob.training.shards.copies import Copies
from elasticjob.training.shards.lag import Lag
from elasticjob.training.shards.layout import RankLayout
from elasticjob.training.shards.peers import Server
from elasticjob.training.shards.store import Address, PieceStore
from elasticjob.training.storage import archives
from elasticjob.training.storage.checkpoints import Checkpoints

log = logging.getLogger(__name__)

_TRIES_WITH_OUTSIDERS, _MOST_TRIES = 2, 20
_WRITERS_PATIENCE = 3  # seconds to wait for other ranks' pieces, before this one writes its copies of them
_LISTING_PATIENCE = 90  # seconds to wait for other ranks' files to show. NFS caches a listing for up to 60
_ALL_NEED_THE_FOLDER = "Each rank writes and reads its own shards, so all must give State the checkpoint_dir."


class ShardManager:
    """Loads the attached parts when a round begins, keeps backup copies of them, and captures them when it ends."""

    def __init__(self, replica: Replica, checkpoints: Checkpoints | None) -> None:
        self._replica, self._checkpoints, self._store = replica, checkpoints, PieceStore()
        self._group: Group | None = None  # None without an agent, when no process outlives a loss
        self._server: Server | None = None
        self._source: Source | None = None  # from the hand-over until the script attaches
        self._fallback: Version | None = None
        self._copies: Copies | None = None  # from then until the round ends
        self._max_lag: int | None = None  # the script's choice
        self._lag, self._tries = Lag(checkpoints.interval if checkpoints else math.inf), 0
        self._duties: dict[str, set[int]] = {}  # the pieces that this rank writes, by layout
        self._to_save: Version | None = None  # of the last commit, if the other ranks are likely to have it too

    @property
    def held(self) -> tuple[int, int] | None:
        """The round and step of the latest commit of which this process has a piece."""
        if copies := self._copies:  # as for any member, it is the step that the round began at
            return self._replica.round or 0, copies.began_at
        return max((piece.version[:2] for piece in self._store.all()), default=None)

    def begin_round(self, group: Group) -> None:
        self._group, self._tries = group, 0

    def find(self) -> survey.CompleteVersion | None:
        """Finds the newest complete version in memory. All ranks must call it."""
        own = self._server.address if self._server else None
        return survey.find(own, self._tries < _TRIES_WITH_OUTSIDERS, self._check) if self._group else None

    def resume_from_memory(self, finding: survey.CompleteVersion) -> None:
        self._store.keep(lambda piece: piece.version in (finding.version, finding.fallback))
        self._store.facts.peers, self._fallback = finding.peers, finding.fallback
        self._resume(lambda: finding.source(self._store, self._check))

    def resume_from_checkpoint(self, name: str) -> None:
        if not (checkpoints := self._checkpoints):
            raise ValueError(_ALL_NEED_THE_FOLDER)
        self.forget()
        self._resume(lambda: checkpoints.health.persistently(lambda: checkpoints.open(name, self._replica)))

    def forget(self) -> None:
        """Frees all pieces, because the round does not resume from them."""
        self._store.keep(lambda _: False)
        self._store.facts.copied = self._store.facts.planned = self._fallback = None

    def attach(self, parts: dict[str, Any], max_lag: int | None) -> None:
        """Attaches the parts and loads the job's state into them. All ranks call it. It may raise `StartAgain`."""
        replica, offsets, number = self._replica, sharding.Offsets(), self._replica.round or 0
        attaching.check_parts(replica, parts)
        if replica.step and not self._source:
            raise ValueError(
                f"The job has taken {replica.step} steps without {sorted(parts)}. Attach them from the start."
            )
        replica.attach(parts)
        if self._checkpoints:
            self._checkpoints.note_settings(replica)
        attaching.check_tensors(replica, uses_nccl=self._group is None or bool(self._group.gpu))
        copies, self._max_lag = self._agree_on_layout(offsets), max_lag
        if not replica.step:  # later, what the script has built is about to be overwritten
            attaching.refuse_splitting_by_hand(replica)

        def fill() -> None:
            if self._source:
                filling.fill_attached_parts(replica, self._source, offsets)
            replica.begin(number)
            self._copies, self._store.facts.is_training = copies, True

        self._on_all_ranks(fill)
        self._source = self._to_save = self._store.facts.planned = None
        self._store.keep(lambda piece: piece.version == self._fallback)
        if self._checkpoints:
            archives.loadable(replica.export())
        self._lag.begin_round()
        self._refresh(copies)

    def before_change(self) -> None:
        """Finishes any refresh, and starts its checkpoint if one is due.

        It runs before an optimizer step or a commit.
        """
        if self._source:  # the script has attached nothing, which the job's state may need
            self._replica.check_fit(self._source.contents[COMMON].outline, self._source.name)
        if self._copies and (to_write := self._copies.settle()) is not None and self._checkpoints:
            self._checkpoints.in_background(lambda: to_write and self._save(to_write))

    def after_commit(self) -> None:
        self._lag.note_commit(time.monotonic())
        if self._copies and self._replica.step >= self._copies.due_at:
            self._lag.note_copy(time.monotonic())
            self._refresh(self._copies)

    def save_last_commit(self) -> None:
        """Writes the final checkpoint. All ranks call it when the training function has returned."""
        assert self._copies
        if checkpoints := self._checkpoints:
            own = [piece.on_host(is_copy=False) for piece in self._copies.take() if piece.number in self._copies.duties]

            def write() -> bool:
                checkpoints.wait()
                return bool(own) and self._save(own)

            checkpoints.health.persistently(write)
            # In a folder that is not shared, no checkpoint can be complete. The status says so already.
            if any(messages.gather(bool(checkpoints.health.sharing_problem))):
                return
            # On a network file system, the last writer may not have seen all the others' files.
            for _ in range(_LISTING_PATIENCE):
                if any(messages.gather(dist.get_rank() == 0 and checkpoints.health.persistently(write))):
                    return
                time.sleep(1)
            raise OSError(f"The final checkpoint in {checkpoints.shared.location} lacks some ranks' files.")

    def end_round(self, is_planned: bool = False, have_all_stopped: bool = False) -> None:
        """Captures the last commit, unless the replica is dirty, and drops the attached parts."""
        replica, facts = self._replica, self._store.facts
        if copies := self._copies:
            copies.end()
            if replica.holds:
                self._store.put(taken := [piece.on_host(is_copy=False) for piece in copies.take()])
                facts.planned = taken[0].version if is_planned else facts.planned
                self._to_save = taken[0].version if have_all_stopped else None
        self._copies = self._source = None
        facts.is_training = False
        if replica.is_sharded:
            replica.detach()
            if replica.step:
                replica.begin_change()  # what is left is not a state to resume from
            gc.collect()
            torch.cuda.empty_cache()

    def save_after_error(self) -> None:
        """Writes this rank's part of the last commit. It waits for nobody, since the others may not have raised."""
        if own := [piece for piece in self._store.of(self._to_save) if self._is_duty(piece)]:
            self._save(own)

    def save_between_rounds(self) -> None:
        """Writes this rank's part of a checkpoint. If that stays incomplete, it tries the last refresh's version."""
        for version in dict.fromkeys((self._to_save, self._store.facts.copied)):
            if version and (held := self._store.of(version)):
                own, others = ([piece for piece in held if self._is_duty(piece) is kind] for kind in (True, False))
                if self._save(own, others, _WRITERS_PATIENCE):
                    return

    def hand_on(self, leave_by: float, is_suspended: bool) -> bool:
        """Serves this process's pieces before it leaves. Returns whether the job no longer needs them."""
        self._store.facts.is_leaving = True
        return bool(self._server and not is_suspended and leaving.hand_on(self._store, self._server.address, leave_by))

    def close(self) -> None:
        """Frees the pieces and stops the server at the end of training. The script keeps its attached parts."""
        self._copies = None
        self.forget()
        slots.free_spare_memory()
        if self._server:
            self._server.close()

    def _is_duty(self, piece: Piece) -> bool:
        return piece.number in self._duties.get(piece.version.layout, ())

    def _check(self) -> None:
        if self._group:
            self._group.interrupt_if_aborted()

    def _resume(self, open_source: Callable[[], Source]) -> None:
        def fill() -> None:
            source = open_source()
            self._replica.is_sharded |= filling.has_more_than(self._replica, source)
            filling.fill_lasting_parts(self._replica, source)
            self._source = source

        self._on_all_ranks(fill)

    def _on_all_ranks(self, read: Callable[[], None]) -> None:
        """Calls `read`, and raises `StartAgain` on all ranks if it fails on any. All ranks must call it.

        A leaving peer may have gone since it was asked, or a checkpoint may be corrupt, while another source is intact.
        """
        problem = ""
        try:
            read()
        except (ConnectionError, Torn) as error:
            problem = str(error)[:200]
        if problem := max(messages.gather(problem)):
            self._copies, self._tries = None, self._tries + 1
            if self._tries == _MOST_TRIES:
                raise dist.DistNetworkError(problem)
            log.warning("Searching for the state again: %s", problem)
            raise StartAgain

    def _agree_on_layout(self, offsets: sharding.Offsets) -> Copies:
        if self._group and not self._server:
            self._server = Server(self._store, self._group.own_addresses()[0])
        node = os.environ.get("ELASTICJOB_POD_NAME", socket.gethostname())
        tensors, shards = capture.digests(self._replica, offsets)
        own = [tensors, os.urandom(4).hex(), self._server and self._server.address, bool(self._checkpoints)]
        rows = messages.gather([*own, shards, os.environ.get(MACHINE_VARIABLE, node), node])
        if odd := [rank for rank, row in enumerate(rows) if row[0] != rows[0][0]]:
            raise ValueError(
                f"Ranks 0 and {odd[0]} have attached different tensors. Only DTensors and a ZeroRedundancyOptimizer "
                "can be resharded, and not the stages of a pipeline."
            )
        if len({row[3] for row in rows}) > 1:
            raise ValueError(_ALL_NEED_THE_FOLDER)
        name, addresses = rows[0][1], [Address(*row[2]) for row in rows if row[2]]
        members = [RankLayout(*row[4:]) for row in rows]
        copies = Copies(self._replica, self._store, offsets, name, members, addresses, self._group)
        held = {piece.version.layout for piece in self._store.all()}
        self._duties = {layout: duties for layout, duties in self._duties.items() if layout in held}
        self._duties[name] = copies.duties
        self._store.facts.peers = self._store.facts.peers.union(addresses)
        return copies

    def _refresh(self, copies: Copies) -> None:
        checkpoints, lag = self._checkpoints, self._max_lag or self._lag.steps
        if copies.begin(lag, bool(checkpoints and checkpoints.due), bool(checkpoints and checkpoints.is_writing)):
            self.before_change()

    def _save(self, own: list[Piece], others: list[Piece] | None = None, patience: float = 0) -> bool:
        assert self._checkpoints
        return self._checkpoints.save_pieces(own, others or (), patience)
