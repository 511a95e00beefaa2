"""A flipped bit is traced to its rank, and differences that a script or other hardware makes are no alarm."""

import random
from unittest import mock

import pytest
import torch

from elasticjob.training.errors import RanksDrifted
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.sync.drift import Drift, Evidence, blame, odd_ranks
from tests.support.ranks import on_ranks


@pytest.mark.parametrize(
    ("checksums", "odd"), [("baa", [0]), ("abaca", [1, 3]), ("ab", []), ("aabb", []), ("abc", []), ("aabc", [])]
)
def test_the_vote(checksums, odd):
    assert odd_ranks(dict(enumerate(checksums))) == odd


@pytest.mark.parametrize(
    ("checksums", "signs", "blamed"),
    [
        ("aab", "", [2]),
        ("aab", "is_first", None),
        ("aab", "is_first is_in_the_optimizer", [2]),
        ("aab", "is_written is_one_element", None),
        ("baa", "", []),
        ("baa", "is_first", None),
        ("baa", "is_in_the_optimizer", [0]),
        ("baa", "is_first is_one_element", [0]),
        ("ab", "is_in_the_optimizer", []),
        ("ab", "is_first is_in_the_optimizer", None),
        ("aabc", "is_in_the_optimizer", []),
        ("abc", "is_in_the_optimizer", None),
        ("aabbcc", "is_in_the_optimizer", None),
    ],
)
def test_who_is_blamed(checksums, signs, blamed):
    assert blame(Evidence(dict(enumerate(checksums)), **dict.fromkeys(signs.split(), True))) == blamed


def compared(change, only=None, is_holder=True):
    """Returns the ranks that the comparison after that change names, and whether this one still holds the state."""
    torch.manual_seed(0)
    model, replica = torch.nn.Sequential(torch.nn.Linear(70, 99), torch.nn.Linear(99, 3).bfloat16()), Replica()
    model.extend([torch.nn.Embedding(5, 2, max_norm=1), torch.nn.Linear(2, 2).requires_grad_(False)])
    replica.put("model", model)
    replica.put("optimizer", optimizer := torch.optim.Adam(model.parameters()))
    replica.begin(1)
    (drift := Drift(replica)).check()
    change(list(model.parameters()))
    optimizer.step()
    replica.round = 1 if is_holder else None
    try:
        drift.check(only)
    except RanksDrifted as error:
        return list(error.sources), replica.holds
    return None, replica.holds


def flipping(rank, seed):
    def flip(parameters):
        chance = random.Random(seed)
        raw = chance.choice(parameters[:4]).data.view(torch.uint8).view(-1)
        raw[chance.randrange(len(raw))] ^= (rank == seed % 3) << chance.randrange(8)

    return flip


def flip_bits(group):
    return [compared(flipping(group.rank, seed)) for seed in range(20)]


def test_any_flipped_bit_is_traced_to_its_rank_which_gives_up_its_state():
    for rank, found in enumerate(on_ranks(3, flip_bits)):
        assert found == [([seed % 3], seed % 3 != rank) for seed in range(20)]


def spoil_more(group):
    def spoil_gradients(odd):
        def change(parameters):
            for parameter in parameters:
                parameter.grad = torch.ones_like(parameter)
            parameters[0].grad[:2] *= -3 if group.rank == odd else 1

        return compared(change)

    def spoil_a_row(odd):
        return compared(lambda parameters: parameters[0].data[3].add_(group.rank == odd))

    return [spoil(odd) for spoil in (spoil_gradients, spoil_a_row) for odd in (0, 2)]


def test_spoiled_gradients_and_rows_are_traced_unless_a_script_may_have_written_on_rank_0():
    for rank, found in enumerate(on_ranks(3, spoil_more)):
        assert found == [([0], rank != 0), ([2], rank != 2), ([], False), ([2], rank != 2)]


def other_cases(group):
    rank, flip = group.rank, flipping(group.rank, 1)
    found = {
        "each its own": compared(lambda parameters: parameters[0].data.add_(rank)),
        "rank 0 does more": compared(lambda parameters: rank or parameters[1].detach().add_(1)),
        "one renormalizes a row": compared(lambda parameters: parameters[4].data[3].div_(1 + (rank == 1))),
        "unfrozen": compared(lambda parameters: parameters[5].requires_grad_().data.add_(rank == 0)),
        "strided": compared(lambda parameters: setattr(parameters[1], "data", torch.ones(99, 2)[:, 0])),
        "other shapes": compared(lambda parameters: setattr(parameters[1], "data", torch.zeros(2 + 99 * rank))),
        "nothing to copy": compared(flip, "if copied"),
        "about to be copied": compared(flip, "if copied", is_holder=rank < 2)[0],
    }
    with mock.patch("torch.get_num_threads", return_value=1 + (rank == 1)):
        return found | {"other hardware": compared(flip)}


def test_other_differences_are_no_alarm_and_two_holders_have_no_majority():
    for found in on_ranks(3, other_cases):
        assert (found.pop("about to be copied"), set(found.values())) == ([], {(None, True)})
