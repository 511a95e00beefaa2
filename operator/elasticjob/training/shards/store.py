"""The pieces that this process holds. The script's thread and those that serve its peers all use them."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from elasticjob.training.model_state.pieces import Piece, Version


class Address(NamedTuple):
    """Where a process serves its pieces. Its random `name` tells it from a later process with the same port."""

    host: str
    port: int
    name: str


@dataclass
class Inventory:
    """What a process tells a peer that asks."""

    pieces: dict[Version, set[int]] = field(default_factory=dict)
    copied: Version | None = None  # the latest version known to have had two holders for every piece
    planned: Version | None = None  # the latest version at which a planned change stopped this process
    peers: set[Address] = field(default_factory=set)  # all who may have pieces of these versions
    is_training: bool = False  # it has yet to take the pieces of its round's last commit
    is_leaving: bool = False


class PieceStore:
    """Pieces by their version and number."""

    def __init__(self) -> None:
        self.facts = Inventory()  # all but the pieces
        self._pieces: dict[tuple[Version, int], Piece] = {}
        self._lock = threading.Lock()

    def inventory(self) -> Inventory:
        found = replace(self.facts, pieces={})
        for piece in self.all():
            found.pieces.setdefault(piece.version, set()).add(piece.number)
        return found

    def all(self) -> list[Piece]:
        with self._lock:
            return list(self._pieces.values())

    def of(self, version: Version | None) -> list[Piece]:
        return [piece for piece in self.all() if piece.version == version]

    def get(self, version: Version, number: int) -> Piece | None:
        return self._pieces.get((version, number))

    def put(self, new: Iterable[Piece]) -> None:
        with self._lock:
            self._pieces |= {(piece.version, piece.number): piece for piece in new}

    def keep(self, is_kept: Callable[[Piece], bool]) -> None:
        """Keeps only the pieces for which `is_kept` is true. The others are freed once nothing is reading them."""
        with self._lock:
            self._pieces = {key: piece for key, piece in self._pieces.items() if is_kept(piece)}
