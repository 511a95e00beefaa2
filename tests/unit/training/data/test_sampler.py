import random
from contextlib import suppress

import pytest
import torch

import elasticjob
from elasticjob.training.data import sharing
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.session import Session
from tests.support.ranks import on_ranks


def take(monkeypatch, step, rank, world, size, **options):
    """That rank's micro-batches in that step, each with its weight."""
    monkeypatch.setattr(sharing, "place", lambda _: (rank, world))
    state = elasticjob.State()
    sampler = elasticjob.Sampler(state, size, **options)
    state._replica.step = step
    assert len(sampler) == len(list(sampler))
    return [(batch, sampler.loss_weight) for batch in next(sampler.steps(sampler))]


@pytest.mark.parametrize("seed", range(25))
def test_each_sample_counts_once_an_epoch_and_in_the_same_step_at_any_world_size(monkeypatch, seed):
    chance = random.Random(seed)
    size, micro = chance.randint(1, 40), chance.choice([None, 1, 2, 5])
    options = {"global_batch_size": chance.randint(1, 16), "epochs": 2, "seed": seed}
    alone = list(elasticjob.Sampler(elasticjob.State(), size, **options))
    epochs = [[i for batch in half for i in batch] for half in (alone[: len(alone) // 2], alone[len(alone) // 2 :])]
    assert [sorted(epoch) for epoch in epochs] == [list(range(size))] * 2
    assert size < 8 or epochs[0] != epochs[1]

    for step, expected in enumerate(alone):
        world = chance.randint(1, 7)
        ranks = [take(monkeypatch, step, rank, world, size, micro_batch_size=micro, **options) for rank in range(world)]
        batches = [batch for rank in ranks for batch in rank]
        assert len({len(rank) for rank in ranks}) == 1, "every rank takes part in every reduction"
        assert all(1 <= len(batch) <= (micro or size) for batch, _ in batches)
        counted = [(sample, weight / len(batch) / world) for batch, weight in batches for sample in batch if weight]
        assert sorted(sample for sample, _ in counted) == sorted(expected)
        assert [weight for _, weight in counted] == pytest.approx([1 / len(expected)] * len(expected))


@pytest.mark.parametrize("bad", [{"global_batch_size": 0}, {"epochs": 1.5}, {"micro_batch_size": 0}, {"max_steps": 0}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be a positive integer"):
        elasticjob.Sampler(elasticjob.State(), 10, **{"global_batch_size": 2} | bad)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [256] * 4 + [6]),
        ({"drop_last": True, "epochs": 2}, [256] * 8),
        ({"max_steps": 7}, [256] * 4 + [6] + [256] * 2),
        ({"max_steps": 7, "epochs": 1}, [256] * 4 + [6]),
        ({"max_steps": 3, "epochs": 9, "drop_last": True}, [256] * 3),
    ],
)
def test_training_ends_at_the_first_limit_and_can_leave_out_short_batches(options, sizes):
    state = elasticjob.State()
    sampler = elasticjob.Sampler(state, 1030, global_batch_size=256, **options)
    assert list(map(len, sampler)) == sizes
    assert len(sampler) == sampler.total_steps == state._replica.total == len(sizes)


def steps_until_stopped(_, is_stream, reads_at):
    """Returns the steps that are taken on two ranks, in batches of 4, 4 and 3, and whether the state is then whole."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    state = elasticjob.State(optimizer=optimizer)
    kind, data = (elasticjob.Stream, range(11)) if is_stream else (elasticjob.Sampler, 11)
    batches = kind(state, data, global_batch_size=4)

    def loop():
        for _ in batches:
            optimizer.step(lambda: state.step in reads_at and batches.loss_weight)
            state.commit()

    with suppress(UnsupportedScript):
        Session(state._replica, None, None).run(loop)
    return state.step, state._replica.holds


@pytest.mark.parametrize("is_stream", [False, True], ids=["sampler", "stream"])
@pytest.mark.parametrize(("reads_at", "steps"), [([], 2), ([0], 2), ([2], 3)])
def test_no_step_with_unequal_shares_is_taken_without_its_loss_weight(is_stream, reads_at, steps):
    assert on_ranks(2, steps_until_stopped, is_stream, reads_at) == [(steps, True)] * 2
