"""Results as Markdown, ready for the docs."""

import sys


class Table:
    def __init__(self, *columns):
        self._lines = [columns, ["---"] * len(columns)]
        self.missed = []

    def add(self, *cells, met=True):
        if not met:
            self.missed.append(str(cells[0]))
        self._lines.append([*cells[:-1], cells[-1] if met else f"{cells[-1]}: **missed**"])

    def __str__(self):
        return "\n".join(f"| {' | '.join(map(str, line))} |" for line in self._lines)


def progress(text):
    print(text, file=sys.stderr, flush=True)
