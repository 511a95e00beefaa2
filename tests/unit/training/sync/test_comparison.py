"""Parts of the state that differ by rank, and a checkpoint folder that does."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import elasticjob
from elasticjob.training.session import Session
from elasticjob.training.sync import comparison, handover
from tests.support.ranks import on_ranks


def train(group, mistake):
    model = nn.BatchNorm1d(1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0), torch.amp.GradScaler("cpu", 2.0 + group.rank)
    alike = {"names": {"a", "b", "c"}, "noise": torch.rand(3) + group.rank, "loss": float("nan")}
    reader = {"shard": group.rank if mistake == "a reader" else 0}
    state = elasticjob.State(model=model, optimizer=optimizer, reader={}, best=9.0, **alike)
    comparison._LEAST_SECONDS_BETWEEN, comparison._MOST_SHARE_OF_TIME = 0, 1e9

    def loop():
        state.reader = reader
        for _ in range(6):
            loss = model(torch.rand(2, 1) + group.rank).sum()
            (scaler.scale(loss) if mistake == "a scaler" else loss).backward()
            optimizer.step()
            if state.step == 3 and (group.rank == 0 or mistake not in ("only rank 0", "a new name")):
                setattr(state, "latest" if mistake == "a new name" else "best", 0.5)
            state.commit()

    Session(state._replica, state._checkpoints, None).alone(loop)
    return state._replica.differing


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (None, set()),
        ("a reader", {"state.reader"}),
        ("only rank 0", {"state.best"}),
        ("a new name", {"state.latest"}),
        ("a scaler", {"a GradScaler that is not in the State"}),
    ],
)
def test_a_part_that_differs_is_named_on_every_rank_while_all_are_still_there(mistake, named):
    assert on_ranks(2, train, mistake) == [named] * 2


def hand_over(group, best):
    """Ranks 0 and 1 are holders, and rank 2 is new."""
    replica = elasticjob.State(best=best[group.rank])._replica
    if group.rank < 2:
        replica.begin(1)
    with suppress(comparison.StateDiffers):
        handover.synchronize(replica, None, 0, None)
    return replica.differing


@pytest.mark.parametrize(("best", "named"), [([1, 1, 9], set()), ([1, 2, 9], {"state.best"})])
def test_at_a_change_holders_are_compared_with_each_other_and_not_with_a_newcomer(best, named):
    assert on_ranks(3, hand_over, best) == [named] * 3


def check_folder(group, folders):
    state = elasticjob.State(checkpoint_dir=folders[group.rank])
    handover.synchronize(state._replica, state._checkpoints, 0, None)
    return state._checkpoints.health.problem


def test_a_folder_that_is_not_shared_or_not_writable_is_found_in_the_first_round(tmp_path):
    shared, own, file = (tmp_path / name for name in ("shared", "own", "file"))
    *fine, alone = on_ranks(3, check_folder, [shared, shared, own])
    assert (fine, list(shared.iterdir())) == (["", ""], [])
    assert alone.startswith(f"{own} is not shared")
    file.touch()
    assert on_ranks(2, check_folder, [file / "run"] * 2) == [f"Can't write to {file}/run: Not a directory.", ""]


def is_due_after_a_change(group, folders, problems):
    state = elasticjob.State(checkpoint_dir=folders[group.rank], best=1)
    if checkpoints := state._checkpoints:
        checkpoints.health.write_problem = problems[group.rank]
    handover.synchronize(state._replica, checkpoints, 0, None)
    return checkpoints and checkpoints.due


def test_a_failed_checkpoint_is_tried_again_at_once_and_only_rank_0_needs_a_folder(tmp_path):
    assert on_ranks(2, is_due_after_a_change, [tmp_path] * 2, ["", "It was full."]) == [True, True]
    assert on_ranks(2, is_due_after_a_change, [tmp_path, None], ["", ""]) == [False, None]
