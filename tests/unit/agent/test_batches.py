"""A model's input is traced to its samples, whatever the script does between its DataLoader and its model."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, dataloader

from elasticjob.agent.recording.batches import LoadedBatches


def reading_ahead(loader):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(loader, [None])))


@pytest.mark.parametrize("change", [torch.clone, lambda x: x + torch.rand(2)], ids=["copied", "noised"])
@pytest.mark.parametrize(
    ("read", "first"),
    [(iter, 0), (reading_ahead, 0), (list, 0), (lambda loader: itertools.islice(loader, 2, None), 4)],
    ids=["plainly", "ahead", "all at once", "skipping"],
)
def test_each_input_gets_the_indices_that_it_was_made_from(monkeypatch, read, first, change):
    for name in ("__next__", "_next_index", "_reset"):  # so that they are put back
        monkeypatch.setattr(dataloader._BaseDataLoaderIter, name, getattr(dataloader._BaseDataLoaderIter, name))
    (batches := LoadedBatches()).watch_loaders(dataloader)
    loader = DataLoader(TensorDataset(torch.arange(10.0)), batch_size=2)
    assert [index for (x,) in read(loader) for index in batches.take(change(x))] == list(range(first, 10))
