"""What the ranks save when they can't go on."""

import pytest
import torch

import elasticjob
from elasticjob.training.session import Session
from elasticjob.training.sync.comparison import StateDiffers
from tests.support.ranks import on_ranks


def meet_a_change_with_differing_values(group, folder):
    """Returns each rank's saved copy, as this rank finds them the moment that it has raised."""
    state = elasticjob.State(best=9.0, checkpoint_dir=folder)

    def take_a_step():
        state.best = float(group.rank)
        state.commit()

    Session(state._replica, None, None).run(take_a_step)  # which saves nothing
    state._replica.place = (group.rank, 3)
    with pytest.raises(StateDiffers, match=r"state\.best"):
        Session(state._replica, state._checkpoints, None).run(take_a_step)
    assert (folder / "step-000000001.pt").exists()
    return [torch.load(file) for file in sorted(folder.glob("step-000000001.by-rank/*.pt"))]


def test_every_ranks_copy_of_a_differing_part_is_saved_before_any_rank_fails(tmp_path):
    assert on_ranks(2, meet_a_change_with_differing_values, tmp_path) == [[{"best": 0.0}, {"best": 1.0}]] * 2
