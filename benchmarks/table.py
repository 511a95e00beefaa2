"""Collects a benchmark's results, as Markdown for the docs and as figures to compare."""

import sys
from collections.abc import Sequence

from benchmarks.figures import USUAL, Figure


class Table:
    def __init__(self, *columns: object) -> None:
        self._lines: list[Sequence[object]] = [columns, ["---"] * len(columns)]
        self.figures: dict[tuple[object, ...], Figure] = {}

    def add(self, *cells: object) -> None:
        self._lines.append(cells)

    def ratio(self, *name: object, of: float, to: float = 1, margin: float = USUAL) -> None:
        """Records a measurement over its baseline, or a ratio as it is. The name's parts make its key."""
        self.figures[name] = Figure(of / to, margin)

    def count(self, *name: object, of: int) -> None:
        """Records how often something went wrong."""
        self.figures[name] = Figure(of, None)

    def __str__(self) -> str:
        return "\n".join(f"| {' | '.join(map(str, line))} |" for line in self._lines)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
