"""Collects a benchmark's results, as Markdown for the docs and as figures to compare."""

import sys

from benchmarks.figures import USUAL, Figure


class Table:
    def __init__(self, *columns):
        self._lines = [columns, ["---"] * len(columns)]
        self.figures = {}

    def add(self, *cells):
        self._lines.append(cells)

    def ratio(self, *name, of, to=1, margin=USUAL):
        """Records a measurement over its baseline, or a ratio as it is. The name's parts make its key."""
        self.figures[name] = Figure(of / to, margin)

    def count(self, *name, of):
        """Records how often something went wrong."""
        self.figures[name] = Figure(of, None)

    def __str__(self):
        return "\n".join(f"| {' | '.join(map(str, line))} |" for line in self._lines)


def progress(text):
    print(text, file=sys.stderr, flush=True)
