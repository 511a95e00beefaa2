"""Whose state the ranks of a new round end up with, and what that is said to have cost."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import elasticjob
from elasticjob.training.sync import handover
from tests.support.ranks import on_ranks


class Copy(NamedTuple):
    """One rank's state before the hand-over. Its weight shows whose it is."""

    weight: float
    step: int = 0
    round: int | None = None
    dirty: bool = False
    idle_for: float | None = None


def state_of(copy, folder):
    state = elasticjob.State(weight=torch.tensor(copy.weight), checkpoint_dir=folder)
    state._replica.step = copy.step
    if copy.round:
        state._replica.begin(copy.round)
    if copy.dirty:
        state._replica.begin_change()
    return state


def synchronize(group, copies, reported_step, folder):
    copy = copies[group.rank]
    state = state_of(copy, folder)
    try:
        resumed = handover.synchronize(state._replica, state._checkpoints, reported_step, copy.idle_for)
    except (elasticjob.StateLost, RuntimeError) as error:  # the second is what the first does to the other ranks
        group.abort()
        return error
    return float(state.weight), state.step, resumed.steps_lost, resumed.idle_for


SAVED = Copy(-1.0, step=5)
# The ranks' copies, the step in the job's status, whether SAVED is on disk, and what every rank must end with.
CASES = {
    "a first start takes rank 0's": ([Copy(1.0), Copy(2.0)], 0, False, (1.0, 0, 0, None)),
    "a newcomer at rank 0 gets a holder's": ([Copy(1.0), Copy(2.0, 7, 1, idle_for=3.0)], 7, True, (2.0, 7, 0, 3.0)),
    "one that is a step behind catches up": (
        [Copy(1.0, 8, 1, idle_for=2.0), Copy(1.0, 8, 1), Copy(2.0, 7, 1, idle_for=4.0)],
        6,
        False,
        (1.0, 8, 0, 2.0),
    ),
    "a dirty one goes back": ([Copy(1.0, 8, 1, dirty=True), Copy(2.0, 7, 1)], 7, False, (2.0, 7, 1, None)),
    "with no holder the checkpoint is loaded": ([Copy(1.0), Copy(2.0, 9, 1, dirty=True)], 8, True, (-1.0, 5, 4, None)),
    "a checkpoint beats a holder that is behind it": ([Copy(1.0), Copy(2.0, 3, 1)], 6, True, (-1.0, 5, 1, None)),
}


@pytest.mark.parametrize(("copies", "reported_step", "saved", "expected"), CASES.values(), ids=CASES)
def test_every_rank_ends_with_the_same_state(tmp_path, copies, reported_step, saved, expected):
    if saved:
        state = state_of(SAVED, tmp_path)
        state._checkpoints.save(state._replica)
    assert on_ranks(len(copies), synchronize, copies, reported_step, tmp_path) == [expected] * len(copies)


@pytest.mark.parametrize(("has_folder", "remedy"), [(True, "must share it"), (False, "Give State a checkpoint_dir")])
def test_a_job_that_has_trained_never_starts_again_from_new_weights(tmp_path, has_folder, remedy):
    first, second = on_ranks(2, synchronize, [Copy(1.0), Copy(2.0)], 5, tmp_path if has_folder else None)
    assert isinstance(first, elasticjob.StateLost)
    assert remedy in str(first)
    assert isinstance(second, Exception)


def hand_over_with_a_frozen_layer(group, seeds):
    torch.manual_seed(seeds[group.rank])
    model = torch.nn.Sequential(torch.nn.Linear(200, 200).requires_grad_(False), torch.nn.Linear(2, 2))
    model[1].weight.data.fill_(group.rank)
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        handover.synchronize(elasticjob.State(model=model)._replica, None, 0, None)
    sent = sum(call.args[0].nbytes for call in broadcast.call_args_list)
    return float(sum(parameter.sum() for parameter in model.parameters())), sent > model[0].weight.nbytes


@pytest.mark.parametrize(("seeds", "travels"), [((0, 0), False), ((0, 1), True)])
def test_frozen_weights_travel_only_if_they_differ(seeds, travels):
    donor, newcomer = on_ranks(2, hand_over_with_a_frozen_layer, seeds)
    assert donor == newcomer == (donor[0], travels)
