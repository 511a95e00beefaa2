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
    later._checkpoints.restore(later._replica, after=-1)
    assert draw_own() == draw_later() == expected
