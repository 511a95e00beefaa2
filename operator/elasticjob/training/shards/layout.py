"""Which ranks have the same shards, and who keeps a copy of whose. Every rank works this out from the same facts."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class RankLayout(NamedTuple):
    """What one rank tells the others as it attaches."""

    shards: str  # a digest of which blocks it has
    machine: str
    node: str


def piece_numbers(members: Sequence[RankLayout]) -> list[int]:
    """Returns each rank's piece number, which is the first rank that has the same shards."""
    first: dict[str, int] = {}
    return [first.setdefault(member.shards, rank) for rank, member in enumerate(members)]


def copiers(members: Sequence[RankLayout]) -> dict[int, int]:
    """Returns the rank that backs up each piece, by piece number. A piece that is on two machines needs no backup.

    In a job on one machine the backup goes to another node, and on one node to another process.
    """
    levels = [m.machine for m in members], [m.node for m in members], [str(rank) for rank in range(len(members))]
    places = next((level for level in levels if len(set(level)) > 1), None)
    if places is None:
        return {}
    homes: dict[int, set[str]] = {}
    for number, place in zip(piece_numbers(members), places, strict=True):
        homes.setdefault(number, set()).add(place)
    # With the ranks sorted by place, shifting by the largest place's rank count usually lands in another place.
    ranks = sorted(range(len(members)), key=lambda rank: (places[rank], rank))
    ((largest, shift),) = Counter(places).most_common(1)
    elsewhere = itertools.cycle(rank for rank in ranks if places[rank] != largest)
    found = {}
    for rank, copier in zip(ranks, ranks[shift:] + ranks[:shift], strict=True):
        if len(homes.get(rank, ())) == 1:
            found[rank] = copier if places[copier] != places[rank] else next(elsewhere)
    return found
