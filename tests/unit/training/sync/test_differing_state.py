"""No rank's copy of a part takes the place of another that differs."""

import pytest
import torch
from torch import nn

import elasticjob
from elasticjob.training.model_state.samples import Elements
from elasticjob.training.session import Session
from elasticjob.training.sync import comparison
from tests.support.ranks import on_ranks


def run(state, function=lambda: None):
    """Returns why it was refused, if it was."""
    try:
        Session(state._replica, state._checkpoints, None).run(function)
    except comparison.StateDiffers as error:
        return str(error)
    return ""


def trained(group, folder, change, is_sharded=False, **options):
    """Returns a State after three steps, with `change` in the last. Only the first has a periodic comparison."""
    comparison._LEAST_SECONDS_BETWEEN = 3600
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    parts = {"best": 9.0, "bank": torch.ones(10_000)} | ({} if is_sharded else {"model": model})
    state = elasticjob.State(checkpoint_dir=folder, **parts, **options)

    def loop():
        if is_sharded:
            state.attach(model=model)
        while state.step < 3:
            if state.step == 2 and group.rank == 0:
                change(state)
            if state.step == 2 and folder:
                state._checkpoints.wait(), state._checkpoints.make_due()
            state.commit()

    return state, run(state, loop)


CHANGES = {
    "best": lambda state: setattr(state, "best", 0.5),
    "bank": lambda state: state.bank.add_(1),
    "model": lambda state: state.model.weight.data.mul_(2),
}


def outcomes(group, folder):
    found = {"start": run(elasticjob.State(shard=group.rank))}

    for name, change in CHANGES.items():
        trained(group, folder / name, change)
        found[f"resumed {name}"] = trained(group, folder / name, change)[1]
        state, _ = trained(group, None, change)
        found[f"unchanged {name}"] = run(state)
        state._replica.place = (group.rank, 3)
        found[f"changed {name}"] = run(state)
    trained(group, folder / "sharded", CHANGES["best"], is_sharded=True)
    found["resumed shards"] = trained(group, folder / "sharded", None, is_sharded=True)[1]

    state, found["overwritten"] = trained(group, folder / "best", None, overwrite_differences_at=3)
    found["best"] = state.best, state._replica.differing

    state, _ = trained(group, None, CHANGES["best"])
    if group.rank == 0:  # it is lost, and a new process takes its place
        state = elasticjob.State(best=9.0, bank=torch.ones(10_000), model=nn.Linear(2, 2))
    found["lost"] = run(state)

    state, _ = trained(group, None, CHANGES["best"])
    run(state, lambda: (setattr(state, "best", 0.5), state.commit()))
    state._replica.place = (group.rank, 3)
    found["alike again"] = run(state)
    return found


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    return on_ranks(2, outcomes, tmp_path_factory.mktemp("saved"))


def test_ranks_that_start_with_different_values_are_refused(by_rank):
    assert all("between ranks: state.shard." in found["start"] for found in by_rank)


@pytest.mark.parametrize("part", CHANGES)
def test_a_change_of_nodes_is_refused_but_not_a_new_round_of_the_same_ranks(by_rank, part):
    for found in by_rank:
        assert f"between ranks: state.{part}. The change of nodes at step 3" in found[f"changed {part}"]
        assert found[f"unchanged {part}"] == ""


def test_a_difference_from_the_last_step_is_known_after_its_rank_is_lost(by_rank):
    assert all("between ranks: state.best." in found["lost"] for found in by_rank)


@pytest.mark.parametrize("part", [*CHANGES, "shards"])
def test_a_resumption_is_refused(by_rank, part):
    assert all("overwrite_differences_at=3" in found[f"resumed {part}"] for found in by_rank)


def test_a_script_can_go_on_from_that_checkpoint_by_naming_its_step(by_rank):
    assert [(found["overwritten"], found["best"]) for found in by_rank] == [("", (0.5, set()))] * 2


def test_a_part_that_is_the_same_again_stops_nothing(by_rank):
    assert [found["alike again"] for found in by_rank] == ["", ""]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_differ_by_rounding_count_as_the_same(dtype):
    one, other = (nn.Linear(50, 50, dtype=dtype) for _ in range(2))
    assert not Elements(one).are_close_to(Elements(other))
    other.load_state_dict({name: t * (1 + 2 * torch.finfo(dtype).eps) for name, t in one.state_dict().items()})
    assert Elements(one).are_close_to(Elements(other))
