"""A checksum that reads no sample still shows another split, and not where this start has put its files."""

import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler

from elasticjob.training.frameworks.virtual import dataset_lists


class Holding(Dataset):
    def __init__(self, items):
        self.items = items


@pytest.mark.parametrize(
    ("one", "other", "are_alike"),
    [
        ([1, 2, 3], [1, 3, 2], False),
        (torch.arange(9).share_memory_(), torch.arange(9).flip(0).share_memory_(), False),
        (multiprocessing.Array("i", [1, 2]), multiprocessing.Array("i", [2, 1]), False),
        (["data/1/train", "data/2/train"], ["data/2/train", "data/1/train"], False),
        ([("/first/a.jpg", "cat"), ("/first/b.jpg", "dog")], [("/next/a.jpg", "cat"), ("/next/b.jpg", "dog")], True),
        (["s3://b/0?Expires=1", "s3://b/1?Expires=1"], ["s3://b/0?Expires=2", "s3://b/1?Expires=2"], True),
        ([object(), object()], [object(), object()], True),
    ],
)
def test_a_datasets_lists(one, other, are_alike):
    first, second = (dataset_lists.checksum(Subset(Holding(items), [0, 1])) for items in (one, other))
    assert (first == second) == are_alike


def test_a_split_in_the_sampler_shows():
    loaders = [DataLoader(range(9), 2, sampler=SubsetRandomSampler(split)) for split in ([1, 2], [1, 2], [1, 3])]
    first, same, other = map(dataset_lists.of_samplers, loaders)
    assert first == same != other
