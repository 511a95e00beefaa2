"""Fewer processes read the batches, draw the numbers and compute the gradients of a run at the full size."""

import itertools
import os
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from elasticjob.training.compat.ddp import release
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual import rng
from elasticjob.training.frameworks.virtual.loader import IndexedLoader
from elasticjob.training.frameworks.virtual.passes import for_round, refuse_inexact_layers
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.frameworks.virtual.turns import Training, Turns
from elasticjob.training.groups.wrappers import Renewable
from tests.support.ranks import on_ranks

FULL, ACCUMULATION = 3, 2
ROWS = torch.arange(2.0 * 35).double().cos().view(35, 2)  # the last rank's last batch is filled up


class Noisy(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + 0.1 * torch.randn(2) + 0.1 * random.random()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1)).double()
        self.seldom, self.never = (nn.Parameter(torch.ones(1).double()) for _ in range(2))
        self.passes = 0

    def forward(self, batch):
        self.passes += 1
        return self.layers(batch).sin().mean() / self.passes + (self.seldom.square().sum() if batch[0, 0] > 0.8 else 0)


def seeded(rank):
    torch.manual_seed(rank)
    random.seed(rank)
    return rng.read()


def virtual_ranks(entries):
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    (ranks := VirtualRanks(FULL, dist.get_rank())).begin_round(entries)
    return ranks


def evaluate(model):
    """Uses each kind of collective, on values that depend on the rank's statistics, generator and attributes."""
    rank, size = dist.get_rank(), dist.get_world_size()
    model.seen = [rank]
    own = model.layers[1].running_mean + torch.rand(4)
    total, highest, of_the_last, rows = own.clone(), own.clone(), own.clone(), [own.clone() for _ in range(size)]
    dist.all_reduce(total)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    dist.barrier()
    dist.broadcast(of_the_last, size - 1)
    dist.all_gather(rows, own + model.seen[0])
    return torch.cat([total, highest, of_the_last, *rows])


def train(group):
    """Two epochs, with an evaluation after each. It is stock DDP at the full size."""
    model, results, passes_here = Model(), {}, 0
    with (renewable := Renewable()).recording():
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
    release(ddp)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    loader = DataLoader(Noisy(), 3, sampler=DistributedSampler(ROWS, FULL, group.rank, seed=5))
    ranks, script = virtual_ranks(list(map(seeded, range(FULL)))), ScriptState([model], [model])
    ranks.follow([model], script.values)
    passes, shared = (
        for_round(renewable, ranks, script.attributes, []),
        IndexedLoader(loader, ranks, lambda: (loader.sampler.epoch, 0)),
    )

    def one_pass(batch, _=None):
        nonlocal passes_here
        passes_here += 1
        ddp(batch).backward()

    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for number, item in enumerate(loader if ranks.is_full else shared._start(), 1):
            with ddp.no_sync() if number % ACCUMULATION else nullcontext():
                one_pass(item) if ranks.is_full else passes.make(item, one_pass)
            if number % ACCUMULATION == 0:
                if not ranks.is_full:
                    passes.end_step()
                results["kept gradient"] = results.get("kept gradient", model.layers[0].weight.grad)
                optimizer.step()
                optimizer.zero_grad()
        turns = Turns(Training(ranks, script), model, is_sharded=False)
        results[epoch] = evaluate(model) if ranks.is_full else turns.run(lambda _: evaluate(model), lambda _: [])
    values = {name: tensor.tolist() for name, tensor in (model.state_dict() | results).items()}
    return values, model.passes, passes_here


def test_any_size_ends_with_the_weights_buffers_numbers_and_evaluations_of_the_full_size():
    def tensors(weights):
        return {name: torch.tensor(values, dtype=torch.float64) for name, values in weights.items()}

    expected, expected_count, _ = on_ranks(FULL, train)[0]
    for size in (1, 2):
        found = on_ranks(size, train)
        torch.testing.assert_close(tensors(found[0][0]), tensors(expected), rtol=0, atol=1e-12)
        assert found[0][1] == expected_count
        assert {passes for *_, passes in found} == {expected_count * FULL // size}, "each process has an equal share"


class Shuffling(BatchSampler):
    """Shuffles a DistributedSampler's batches in one of several ways."""

    def __init__(self, how):
        super().__init__(DistributedSampler(ROWS, FULL, 0, shuffle=False), 2, drop_last=False)
        self.how, self.generator, self.places = how, random.Random(0), list(range(6))
        self.temperature, self.helper = 1.0, np.random.RandomState(0)

    def __iter__(self):
        batches = list(super().__iter__())
        if self.how == "in place":
            self.generator.shuffle(self.places)
        if self.how == "warming":
            self.temperature *= 2
        if self.how == "by a helper":
            self.helper.shuffle(batches)
        source = {"own": self.generator, "global": random, "by chance": random.Random()}.get(self.how)
        for place in source.sample(range(6), 6) if source else self.places:
            yield random.sample(batches[place], 2) if self.how == "as it goes" else batches[place]


def read(_, how, workers, stops):
    """Reads three epochs for all ranks, with a new loader and only the entries after each of those many batches."""

    def new_loader(entries):
        ranks = virtual_ranks(entries)
        options = {"num_workers": 2, "persistent_workers": workers == "persistent"} if workers else {}
        options |= {"multiprocessing_context": "fork"} if workers else {}
        return ranks, IndexedLoader(DataLoader(Noisy(), batch_sampler=Shuffling(how), **options), ranks, lambda: place)

    found, (ranks, loader) = [], new_loader(list(map(seeded, range(FULL))))
    try:
        for start, end in itertools.pairwise(sorted({0, 6, 12, 18, *stops})):
            if start in stops:
                ranks, loader = new_loader(list(ranks.entries().values()))
            place = divmod(start, 6)
            for batches in itertools.islice(loader._start(), end - start):
                for rank, batch in zip(ranks.local, batches, strict=True):
                    with ranks.drawing(rank):
                        found.append((batch + torch.rand(1) + random.random()).tolist())
    except UnsupportedScript as refusal:
        return str(refusal)
    return found


def read_as_stock(_, how, workers):
    by_rank = []
    for rank in range(FULL):
        seeded(rank)
        options = {"num_workers": 2, "persistent_workers": workers == "persistent"} if workers else {}
        options |= {"multiprocessing_context": "fork"} if workers else {}
        loader = DataLoader(Noisy(), batch_sampler=Shuffling(how), **options)
        loader.batch_sampler.sampler.rank = rank
        by_rank.append([(batch + torch.rand(1) + random.random()).tolist() for _ in range(3) for batch in loader])
    return list(itertools.chain.from_iterable(zip(*by_rank, strict=True)))


def read_both(group, how, workers):
    return read(group, how, workers, (3, 6, 8, 13)), read_as_stock(group, how, workers)


@pytest.mark.parametrize(("how", "workers"), [("own", ""), ("global", ""), ("global", "new"), ("own", "persistent")])
def test_a_process_that_takes_ranks_over_reads_on_as_their_own_loaders_would(how, workers):
    ((ours, stock),) = on_ranks(1, read_both, how, workers)
    assert ours == stock


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("by chance", "gives another order when its epoch is repeated"),
        ("as it goes", "draws from a global generator as it goes"),
        ("in place", "Training changes Shuffling.places"),
        ("warming", "Training changes Shuffling.temperature"),
        ("by a helper", "Training changes Shuffling.helper"),
    ],
)
def test_an_order_that_cannot_be_repeated_is_refused(how, cause):
    assert cause in on_ranks(1, read, how, "", (4,))[0]


def share_a_generator(_):
    ranks, generator = virtual_ranks([seeded(0)] * FULL), torch.Generator()
    loader = IndexedLoader(DataLoader(ROWS, batch_sampler=Shuffling(""), generator=generator), ranks, lambda: (0, 0))
    list(loader._start())
    ranks.before_commit()
    list(DataLoader(ROWS, generator=generator))
    with pytest.raises(UnsupportedScript) as refusal:
        ranks.before_commit()
    return str(refusal.value)


def test_a_generator_that_an_evaluation_shares_is_refused_before_its_commit():
    assert "shares its generator" in on_ranks(1, share_a_generator)[0]


def draw_in_a_hook(_, kind):
    ranks = virtual_ranks([seeded(0)] * FULL)
    try:
        for _ in range(2):
            for rank in ranks.local:
                with ranks.drawing(rank):
                    torch.rand(1)
            random.random() if kind == "python" else torch.rand(1)
        return len({entry["python"] for entry in ranks.entries().values()})
    except UnsupportedScript as refusal:
        return str(refusal)


def test_a_hook_may_draw_only_from_a_generator_that_training_leaves_alone():
    assert on_ranks(1, draw_in_a_hook, "python") == [1], "and ranks that had the same state still have"
    assert "A hook draws from the torch random generator" in on_ranks(1, draw_in_a_hook, "torch")[0]


class DataLoaderShard(DataLoader):
    pass


def read_a_namesake(_):
    loader = DataLoaderShard(ROWS, 3, sampler=DistributedSampler(ROWS, FULL, 0))
    return len(list(IndexedLoader(loader, virtual_ranks([seeded(0)] * FULL), lambda: (0, 0))._start()))


def test_a_loader_is_not_taken_for_accelerates_by_its_name():
    assert on_ranks(1, read_a_namesake) == [4]


class ByRank(DistributedSampler):
    def __init__(self):
        super().__init__(ROWS, FULL, 0)
        self.offset = self.rank


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        (DataLoader(ROWS, shuffle=True), "RandomSampler"),
        (DataLoader(ROWS), "SequentialSampler can't be worked out for 3 ranks"),
        (DataLoader(ROWS, sampler=DistributedSampler(ROWS, 2, 0)), "for 3 ranks"),
        (DataLoader(ROWS, sampler=ByRank()), "the sampler ByRank"),
        (DataLoader(ROWS, batch_sampler=[[0, 1]]), "the sampler list"),
        (list(ROWS), "comes from a list"),
    ],
)
def test_a_loader_whose_order_cannot_be_worked_out_is_refused(loader, cause):
    with pytest.raises(UnsupportedScript, match=cause):
        IndexedLoader(loader, VirtualRanks(FULL, 0), tuple)


@pytest.mark.parametrize("layer", [nn.SyncBatchNorm(1), nn.Embedding(1, 1, sparse=True)], ids=repr)
def test_a_layer_that_needs_all_ranks_at_once_is_refused(layer):
    with pytest.raises(UnsupportedScript, match=type(layer).__name__):
        refuse_inexact_layers(nn.Sequential(layer))
