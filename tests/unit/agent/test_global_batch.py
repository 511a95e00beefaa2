"""The share of the global batch that one process is seen to train on, with real DataLoaders."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, dataloader

import elasticjob
from elasticjob.agent.diagnosis.global_batch import MOST_STEPS, usual_batch
from elasticjob.agent.in_worker import shared
from elasticjob.agent.in_worker.meter import Meter
from elasticjob.agent.in_worker.reports import StepTimes
from elasticjob.training.data import sampler


class Loop:
    """Stands for the model and the optimizers of a script that a meter watches."""

    def __init__(self, monkeypatch):
        iterator = dataloader._BaseDataLoaderIter
        patched = (iterator, "__next__"), (iterator, "_next_index"), (torch.autograd, "backward")
        for owner, name in (*patched, (sampler.Sampler, "__iter__")):
            monkeypatch.setattr(owner, name, getattr(owner, name))
        self.numbers, self.optimizers = memoryview(bytearray(shared.SIZE)).cast("d"), (object(), object())
        self.meter = Meter(self.numbers, on_first_step=lambda: None)
        self.meter.watch_loaders(dataloader)
        self.meter.watch_backward(torch.autograd)
        self.meter.watch_sampler(sampler)

    def backward(self):
        torch.ones(1, requires_grad=True).sum().backward()

    def step(self, optimizer=0):
        self.backward()
        self.meter._before_step(self.optimizers[optimizer])
        self.meter._after_step(self.optimizers[optimizer])

    def verdicts(self):
        """What the agent would make of it, whichever step it looks after."""
        places = map(shared.place_of, range(1, int(self.numbers[shared.STEPS])))
        counts = [StepTimes(*self.numbers[place : place + shared.STEP_FIELDS]).batch for place in places]
        return {usual_batch(counts[:end][-MOST_STEPS:]) for end in range(len(counts) + 1)} - {None}


def epochs(size, **options):
    loader = DataLoader(range(size), 8, **options)
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 30)


def short_last_batch(loop):
    for _ in epochs(11):
        loop.step()


def prefetching(loop):
    for _ in epochs(27, num_workers=1, prefetch_factor=4, persistent_workers=True):
        loop.step()


def looking_ahead(loop):
    for _ in range(8):
        for _ in itertools.pairwise(itertools.chain(DataLoader(range(32), 8), [None])):
            loop.step()


def evaluation_after_each_step(loop):
    for _ in epochs(80):
        loop.step()
        for _ in DataLoader(range(30), 10):
            pass
        with torch.no_grad():
            next(iter(DataLoader(range(30), 10)))


def accumulation_with_a_short_last_step(loop):
    for _ in range(10):
        for number, _ in enumerate(DataLoader(range(12), 4), start=1):
            loop.step() if number > 1 else loop.backward()


def two_optimizers(loop):
    for _ in epochs(80):
        loop.step(0)
        loop.step(1)


def the_librarys_unequal_micro_batches(loop):
    state = elasticjob.State(model=torch.nn.Linear(1, 1))
    shares = elasticjob.Sampler(state, 80, global_batch_size=8, micro_batch_size=3)
    for number, _ in enumerate(DataLoader(range(80), batch_sampler=shares), start=1):
        loop.backward() if number % 3 else loop.step()


def batches_of_many_sizes(loop):
    for _ in DataLoader(range(9), batch_sampler=[[0] * (1 + number % 5) for number in range(30)]):
        loop.step()


def ready_made_batches(loop):
    for _ in DataLoader([torch.ones(8)] * 30, batch_size=None):
        loop.step()


@pytest.mark.parametrize(
    "script",
    [
        short_last_batch,
        prefetching,
        looking_ahead,
        evaluation_after_each_step,
        accumulation_with_a_short_last_step,
        two_optimizers,
        the_librarys_unequal_micro_batches,
    ],
)
def test_a_usual_steps_samples_are_counted(script, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    script(loop := Loop(monkeypatch))
    assert loop.verdicts() == {8}


@pytest.mark.parametrize("script", [batches_of_many_sizes, ready_made_batches])
def test_a_batch_without_a_known_size_is_not_guessed(script, monkeypatch):
    script(loop := Loop(monkeypatch))
    assert not loop.verdicts()
