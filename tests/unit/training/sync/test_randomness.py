"""Random numbers through a checkpoint, which has what a hand-over has."""

import random
from contextlib import suppress

import numpy
import pytest
import torch
from torch.utils.data import DataLoader

import elasticjob
from elasticjob.training.session import Session
from elasticjob.training.sync import comparison
from tests.support.ranks import on_ranks


def draw():
    return torch.randn(1).item(), random.gauss(), numpy.random.randn()


def seed(number):
    for generator in (torch.manual_seed, random.seed, numpy.random.seed):
        generator(number)


def train(group, folder, fails_at, habit):
    """What it draws in each step."""
    comparison._LEAST_SECONDS_BETWEEN, comparison._MOST_SHARE_OF_TIME = 0, 1e9 if habit == "starts late" else 1e-9
    seed(0 if habit == "one seed" else group.rank)
    optimizer, drawn = torch.optim.SGD([torch.zeros(1, requires_grad=True)]), {}
    state = elasticjob.State(optimizer=None if habit == "no optimizer" else optimizer, checkpoint_dir=folder)
    sampler = habit != "no sampler" and elasticjob.Sampler(state, 8, global_batch_size=1)

    def loop():
        for _ in DataLoader(range(8), batch_sampler=sampler) if sampler else range(state.step, 8):
            drawn[state.step] = [draw()] * (habit != "starts late") or ([draw()] if state.step > 2 else [])
            if state.step == fails_at:
                raise KeyError
            assert not sampler or sampler.loss_weight >= 0
            optimizer.step()
            drawn[state.step] += [draw()] if habit == "draws late" else []
            state.commit()

    with suppress(KeyError):
        Session(state._replica, state._checkpoints, None).run(loop)
    return drawn


def resume(group, folder, habit):
    undisturbed = train(group, None, None, habit)
    return undisturbed, train(group, folder, 5, habit) | train(group, folder, None, habit)


@pytest.mark.parametrize("habit", ["usual", "no sampler", "no optimizer", "draws late", "starts late"])
def test_at_the_same_size_each_rank_goes_on_with_its_own_numbers(tmp_path, habit):
    for undisturbed, resumed in on_ranks(2, resume, tmp_path, habit):
        assert resumed == undisturbed


def test_an_undisturbed_run_draws_what_it_would_without_the_library():
    for rank, drawn in enumerate(on_ranks(2, train, None, None, "usual")):
        seed(rank)
        assert list(drawn.values()) == [[draw()] for _ in DataLoader(range(8))]


def test_newcomers_share_no_numbers_even_if_the_script_gives_all_ranks_one_seed(tmp_path):
    (first,) = on_ranks(1, train, tmp_path, 3, "one seed")
    grown = on_ranks(3, train, tmp_path, None, "one seed")
    numbers = [number for drawn in (first | grown[0], *grown[1:]) for (step,) in drawn.values() for number in step]
    assert len(set(numbers)) == len(numbers) == 3 * (8 + 5 + 5)


def test_the_scripts_own_generators_are_restored_in_place(tmp_path):
    def make():
        own = [torch.Generator().manual_seed(1), random.Random(1), numpy.random.default_rng(1)]
        own.append(numpy.random.Generator(numpy.random.MT19937(1)))
        state = elasticjob.State(first=own[0], others=own[1:], checkpoint_dir=tmp_path)
        return state, lambda: [torch.rand(1, generator=own[0]).item(), *(other.random() for other in own[1:])]

    (state, draw_own), (later, draw_later) = make(), make()
    draw_own()
    state._replica.begin(1)
    state._checkpoints.save(state._replica)
    expected = draw_own()
    state._replica.roll_back()
    later._checkpoints.restore(later._replica, after=-1, has_stepped=True)
    assert draw_own() == draw_later() == expected


def draw_from_a_stream(group, folder, fails_at):
    def read(file):
        for number in range(8):
            if (file, number) == (1, fails_at):
                raise OSError
            yield number

    def loop():
        for _ in stream:
            drawn[state.step] = draw()
            torch.distributed.all_reduce(torch.ones(1))
            state.commit()

    seed(group.rank)
    state, drawn = elasticjob.State(checkpoint_dir=folder), {}
    stream = elasticjob.Stream(state, [0, 1], read, global_batch_size=2)
    with suppress(OSError, RuntimeError):
        Session(state._replica, state._checkpoints, None).run(loop)
    if fails_at:
        group.abort()  # as the process's exit would
    return drawn


@pytest.mark.parametrize("size", [1, 2])
def test_a_read_that_fails_leaves_the_numbers_of_the_last_commit(tmp_path, size):
    runs = ((None, None), (tmp_path, 5), (tmp_path, None))
    undisturbed, first, second = (on_ranks(size, draw_from_a_stream, *run) for run in runs)
    assert [before | after for before, after in zip(first, second, strict=True)] == undisturbed
    assert 0 < len(second[0]) < 8
