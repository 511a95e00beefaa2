"""Passes a process's pieces to its peers before it exits, since the job may need them."""

import random
import time
from collections.abc import Collection
from contextlib import suppress

from elasticjob.training.model_state.pieces import Version
from elasticjob.training.shards import survey
from elasticjob.training.shards.peers import Peer
from elasticjob.training.shards.store import Address, Inventory, PieceStore

_SHARE_TO_WAIT = 1 / 3  # of the time that is left. The rest is for handing the pieces on, and for a checkpoint
_POLL_SECONDS = 0.2


def hand_on(store: PieceStore, own: Address, leave_by: float) -> bool:
    """Serves the pieces until the job no longer needs them, and returns whether that happened.

    The next round reads directly from this process. If that round is too slow to start, staying peers copy the pieces.
    """
    if not (newest := max((piece.version for piece in store.all()), default=None)):
        return True
    wait_until = time.monotonic() + _SHARE_TO_WAIT * (leave_by - time.monotonic())
    while staying := _staying(store.facts.peers - {own}):
        witness = {random.SystemRandom().choice(list(staying))}
        while not _has_moved_past(staying.values(), newest) and time.monotonic() < wait_until and staying:
            time.sleep(_POLL_SECONDS)
            staying = _staying(witness)
        if _has_moved_past(staying.values(), newest):
            return True
        if time.monotonic() >= wait_until:
            _donate(store, own)
            break
    return False


def _staying(peers: Collection[Address]) -> dict[Address, Inventory]:
    answers = survey.ask([Peer(address) for address in peers])
    return {address: inventory for address, inventory in answers.items() if not inventory.is_leaving}


def _has_moved_past(inventories: Collection[Inventory], version: Version) -> bool:
    return any(found.copied and found.copied.round > version.round for found in inventories)


def _donate(store: PieceStore, own: Address) -> None:
    """Has staying peers copy the pieces that they all lack, newest first. Piece numbers spread the load."""
    staying = _staying(store.facts.peers - {own})
    takers = sorted(staying)
    for piece in sorted(store.all(), key=lambda piece: piece.version, reverse=True):
        if not any(piece.number in found.pieces.get(piece.version, ()) for found in staying.values()):
            for turn in range(piece.number, piece.number + len(takers)):
                with suppress(OSError):
                    Peer(takers[turn % len(takers)]).adopt(piece.version, piece.number, own)
                    break
