"""Fewer ranks read the batches, and compute the gradients, of a run at the full size."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.batches import FullSizeLoader
from elasticjob.training.frameworks.passes import Passes, refuse_inexact_layers
from elasticjob.training.frameworks.script_state.state import ScriptState
from tests.support.ranks import on_ranks

FULL = 3
ROWS = torch.arange(2.0 * 23).double().cos().view(23, 2)  # the last batch is short, and the last rank's is filled up


class Model(nn.Module):
    def __init__(self, gathers):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
        self.seldom, self.never = (nn.Parameter(torch.ones(1).double()) for _ in range(2))
        self.gathers, self.passes = gathers, 0

    def forward(self, batch):
        self.passes += 1
        if self.gathers:
            dist.all_reduce(torch.zeros(1))
        return self.layers(batch).sin().mean() / self.passes + (self.seldom.square().sum() if batch[0, 0] > 0.8 else 0)


def train(group, gathers):
    """Two epochs, from the second batch on. It is stock DDP at the full size."""
    model, rank = Model(gathers), group.rank
    ddp, optimizer = (
        DistributedDataParallel(model, find_unused_parameters=True),
        torch.optim.AdamW(model.parameters(), eps=1e-3),
    )
    loader = DataLoader(ROWS, 3, sampler=DistributedSampler(ROWS, FULL, rank, seed=5))
    passes = Passes(ddp, FULL, ScriptState([model], [model]).attributes)
    for epoch, start in ((0, 1), (1, 0)):
        loader.sampler.set_epoch(epoch)
        shared = FullSizeLoader(loader, FULL, functools.partial(tuple, (epoch, start)))
        for item in list(loader)[start:] if group.size == FULL else shared:
            if group.size == FULL:
                ddp(item).backward()
            else:
                passes.make(lambda place, item=item: ddp(item[place]).backward())
                passes.reduce()
            optimizer.step()
            optimizer.zero_grad()
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}, model.passes


@pytest.mark.parametrize("gathers", [False, True], ids=["plain", "with a collective in each pass"])
def test_any_size_ends_with_the_weights_buffers_and_numbers_of_the_full_size(gathers):
    def tensors(weights):
        return {name: torch.tensor(values, dtype=torch.float64) for name, values in weights.items()}

    expected, expected_passes = on_ranks(FULL, train, gathers)[0]
    for size in (1, 2):
        weights, passes = on_ranks(size, train, gathers)[0]
        torch.testing.assert_close(tensors(weights), tensors(expected), rtol=0, atol=1e-12)
        assert passes == expected_passes


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        (DataLoader(ROWS, shuffle=True), "RandomSampler"),
        (DataLoader(ROWS), "SequentialSampler can't be worked out for 3 ranks"),
        (DataLoader(ROWS, sampler=DistributedSampler(ROWS, 2, 0)), "for 3 ranks"),
        (DataLoader(ROWS, batch_sampler=[[0, 1]]), "the sampler list"),
        (list(ROWS), "comes from a list"),
    ],
)
def test_a_loader_whose_order_cannot_be_worked_out_is_refused(loader, cause):
    with pytest.raises(UnsupportedScript, match=cause):
        FullSizeLoader(loader, FULL, tuple)


@pytest.mark.parametrize("layer", [nn.SyncBatchNorm(1), nn.Embedding(1, 1, sparse=True)], ids=repr)
def test_a_layer_that_needs_all_ranks_at_once_is_refused(layer):
    with pytest.raises(UnsupportedScript, match=type(layer).__name__):
        refuse_inexact_layers(nn.Sequential(layer))
