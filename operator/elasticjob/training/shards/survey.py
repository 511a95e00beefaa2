"""Finds the newest complete version in the memory of a round's members and of the processes that have left."""

import os
import pickle
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import torch.distributed as dist

from elasticjob.training.groups import messages
from elasticjob.training.model_state.pieces import Contents, Read, Source, Version
from elasticjob.training.shards.peers import MEMBER_PATIENCE, OUTSIDER_PATIENCE, Peer
from elasticjob.training.shards.store import Address, Inventory, PieceStore

_AT_ONCE = 64
_POLL_SECONDS = 0.01

Inventories = Mapping[Address, Inventory]


@dataclass(frozen=True)
class CompleteVersion:
    """A complete version, and where its pieces are."""

    version: Version
    holders: dict[int, list[Address]]  # members first
    contents: dict[int, Contents]
    fallback: Version  # the one to keep in case a node is lost before the new round has its own copies
    members: set[Address]
    peers: set[Address]  # all who have answered

    def source(self, store: PieceStore, check: Callable[[], None]) -> Source:
        """Returns a source that prefers this rank's own pieces, and spreads other reads over their holders."""

        def read(number: int, reads: Sequence[Read]) -> None:
            if piece := store.get(self.version, number):
                for part in reads:
                    part.take_from(piece.tensors[part.slot])
                return None
            holders = self.holders[number]
            turn = dist.get_rank() % len(holders)
            for address in holders[turn:] + holders[:turn]:
                with suppress(OSError):
                    return _peer(address, self.members, check).read(self.version, number, reads)
            raise ConnectionError(f"No peer gives piece {number} of step {self.version.step}.")

        order = sorted(self.contents, key=lambda number: store.get(self.version, number) is None)
        return Source("the job's state", {number: self.contents[number] for number in order}, read)


def whole_versions(inventories: Iterable[Inventory]) -> list[Version]:
    """Returns the versions of which every piece is held somewhere, newest first."""
    held: dict[Version, set[int]] = {}
    for inventory in inventories:
        for version, numbers in inventory.pieces.items():
            held.setdefault(version, set()).update(numbers)
    return sorted((version for version, numbers in held.items() if numbers >= set(version.needs)), reverse=True)


def needs_outsiders(inventories: Collection[Inventory]) -> bool:
    """Whether to ask processes outside the round. After a node's loss that rarely helps, and takes seconds."""
    whole = whole_versions(inventories)
    return not whole or any(found.planned and found.planned > whole[0] for found in inventories)


def find(own: Address | None, may_ask_outsiders: bool, check: Callable[[], None]) -> CompleteVersion | None:
    """Finds the newest complete version. All ranks call it: rank 0 asks the peers, and broadcasts the result."""
    members = {Address(*address) for address in messages.gather(own) if address}
    finding = _survey(members, may_ask_outsiders, check) if dist.get_rank() == 0 else None
    return pickle.loads(messages.broadcast(pickle.dumps(finding), 0))  # type: ignore[no-any-return]


def ask(peers: Collection[Peer], until_still: bool = False) -> dict[Address, Inventory]:
    """Returns the inventories of the peers that answer. With `until_still`, it waits for them to stop training."""

    def inventory_of(peer: Peer) -> Inventory | None:
        give_up_at = time.monotonic() + MEMBER_PATIENCE
        while True:
            try:
                found = peer.inventory()
                if not (until_still and found.is_training and time.monotonic() < give_up_at):
                    return found
            except (ConnectionRefusedError, PermissionError, TimeoutError):
                return None
            except OSError:  # as it closes its group, it shuts down its connections to its peers
                give_up_at = min(give_up_at, time.monotonic() + OUTSIDER_PATIENCE / 3)
                if time.monotonic() > give_up_at:
                    return None
            peer.check()
            time.sleep(_POLL_SECONDS)

    with ThreadPoolExecutor(_AT_ONCE, "elasticjob-survey") as pool:
        return {peer.address: found for peer, found in zip(peers, pool.map(inventory_of, peers), strict=True) if found}


def _survey(members: set[Address], may_ask_outsiders: bool, check: Callable[[], None]) -> CompleteVersion | None:
    inventories = ask([_peer(address, members, check) for address in members])
    if silent := members - inventories.keys():
        raise dist.DistNetworkError(f"Can't reach the member at {min(silent).host}, which has shards of the state.")
    if may_ask_outsiders and needs_outsiders(inventories.values()):
        outsiders = set[Address]().union(*(found.peers for found in inventories.values())) - members
        # With no complete version, a node that is only set aside is worth waiting for until it is evicted.
        longer = 0 if whole_versions(inventories.values()) else int(os.environ.get("ELASTICJOB_HEARTBEAT_TIMEOUT", 0))
        patience = max(OUTSIDER_PATIENCE, longer)
        inventories |= ask([Peer(address, patience, check) for address in outsiders], until_still=True)
    whole = whole_versions(inventories.values())
    for version in whole:
        holders: dict[int, list[Address]] = {number: [] for number in version.needs}
        for address, found in inventories.items():
            for number in found.pieces.get(version, ()):
                holders[number].append(address)
        try:
            contents = {n: _peer(at[0], members, check).contents(version, n) for n, at in holders.items()}
        except OSError:  # a leaver has gone since, and may have handed its pieces on
            check()
            return _survey(members, may_ask_outsiders, check)
        copied = {found.copied for found in inventories.values()}
        fallback = next((candidate for candidate in whole if candidate in copied), version)
        return CompleteVersion(version, holders, contents, fallback, members, set(inventories))
    return None


def _peer(address: Address, members: Collection[Address], check: Callable[[], None]) -> Peer:
    return Peer(address, MEMBER_PATIENCE if address in members else OUTSIDER_PATIENCE, check)
