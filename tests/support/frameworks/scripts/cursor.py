"""An iterable dataset that keeps its place in an attribute."""

import torch


class Cursor(torch.utils.data.IterableDataset):
    def __init__(self, rows, is_uneven):
        self.rows, self.is_uneven = rows, is_uneven

    def __iter__(self):
        rank = torch.distributed.get_rank()
        self.rest = iter(self.rows[: 42 if self.is_uneven and rank else None][rank::2])
        return self

    def __next__(self):
        return next(self.rest)
