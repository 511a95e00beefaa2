"""What `load_state_dict` would change or leave out: the types of an optimizer's state, and modules' flags."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import elasticjob
from elasticjob.protocol.environment import ROUND_VARIABLE
from elasticjob.training.groups.group import Group
from elasticjob.training.model_state import sharding
from elasticjob.training.session import Session
from elasticjob.training.sync import handover
from tests.support.ranks import on_ranks


class WithMasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-4})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                own = self.state[parameter]
                master = own.setdefault("master", parameter.detach().double())
                parameter.copy_(master.sub_(self.param_groups[0]["lr"] * parameter.grad.sign().double()))
                own |= {"counts": [own.get("counts", [torch.tensor(1000)])[0] + 1], "kind": "sign"}


class Wrapper:
    """It has an optimizer inside, and does not look like one."""

    def __init__(self, inner):
        self._inner = inner

    def state_dict(self):
        return self._inner.state_dict()

    def load_state_dict(self, saved):
        self._inner.load_state_dict(saved)


def exactly(optimizer):
    def described(tensor):
        return tensor.dtype, getattr(tensor, "full_tensor", tensor.clone)().tolist()

    states = [own for _, own in sorted(optimizer.state_dict()["state"].items())]
    return [(described(own["master"]), described(own["counts"][0]), own["kind"]) for own in states]


def build(is_sharded):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2)).bfloat16()
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "optimizer": WithMasterWeights(model.parameters())}


def take_a_step(state):
    """The body is unfrozen at step 1, and the head is frozen and set to evaluate at step 2."""
    if state.step == 1:
        state.model[0].requires_grad_(True)
    if state.step == 2:
        state.model[1].requires_grad_(False).eval()
    state.model(torch.ones(1, 4).bfloat16()).sum().backward()
    state.optimizer.step()
    state.optimizer.zero_grad()


def state_and_flags(state):
    return exactly(state.optimizer), [(layer.weight.requires_grad, layer.training) for layer in state.model]


def train(folder, steps, is_sharded):
    state = elasticjob.State(checkpoint_dir=folder, **({} if is_sharded else build(is_sharded)))

    def loop():
        if is_sharded:
            state.attach(**build(is_sharded))
        while state.step < steps:
            take_a_step(state)
            state.commit()

    Session(state._replica, state._checkpoints, None).alone(loop)
    return state_and_flags(state)


def stop_and_resume(_, folder):
    results = {}
    for kinds in [(False, False), (True, True), (False, True), (True, False)]:
        train(folder / str(kinds), 3, kinds[0])
        results[kinds] = train(folder / str(kinds), 5, kinds[1])
    return results, train(None, 5, is_sharded=False)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    return on_ranks(2, stop_and_resume, tmp_path_factory.mktemp("saved"))


def test_an_optimizers_state_comes_bit_for_bit_from_both_kinds_of_checkpoint_and_from_a_donor(resumed):
    for results, (undisturbed, _) in resumed:
        assert {kinds: state for kinds, (state, _) in results.items()} == dict.fromkeys(results, undisturbed)


def test_frozen_parameters_and_training_modes_come_from_both_kinds_of_checkpoint_and_from_a_donor(resumed):
    for results, _ in resumed:
        assert [flags for _, flags in results.values()] == [[(True, True), (False, False)]] * 4


def shrink_and_grow(first):
    """Returns what this rank has after each of its rounds, of two ranks, one and two. There is no checkpoint."""
    state, group, found = elasticjob.State(), first, []
    replica = state._replica
    shards = Session(replica, None, None)._shards
    for number, (size, steps) in enumerate([(2, 3), (1, 4), (2, 5)], start=1):
        if first.rank >= size:
            continue
        if number > 1:
            group.close()
            group = Group(first._env | {"WORLD_SIZE": size, ROUND_VARIABLE: str(number)})
            group.form(timedelta(seconds=60), gpu=None)
        shards.begin_round(group)
        handover.synchronize(replica, None, 0, None, shards)
        replica.begin(number)
        shards.attach(build(is_sharded=True), max_lag=100)
        while state.step < steps:
            take_a_step(state)
            replica.commit()
        found.append(state_and_flags(state))
        shards.end_round(is_planned=True, have_all_stopped=True)
        dist.barrier()
    return found


@pytest.fixture(scope="module")
def resized():
    return on_ranks(2, shrink_and_grow)


def test_an_optimizers_state_comes_bit_for_bit_from_the_shards_in_memory(resized, resumed):
    _, (undisturbed, _) = resumed[0]
    assert [rounds[-1][0] for rounds in resized] == [undisturbed] * 2


def test_frozen_parameters_and_training_modes_come_through_a_shrink_and_a_growth_of_shards(resized):
    assert [flags for rounds in resized for _, flags in rounds] == [[(True, True), (False, False)]] * 5


def test_a_broken_step_leaves_the_flags_and_a_wrapped_optimizers_state_as_they_were():
    model = nn.Linear(1, 1).bfloat16()
    optimizer = WithMasterWeights(model.parameters())
    model(torch.ones(1).bfloat16()).backward()
    optimizer.step()
    replica, before = elasticjob.State(model=model, inner=Wrapper(optimizer))._replica, exactly(optimizer)
    replica.follow_flags()
    replica.begin(1)
    model.bias.requires_grad_(False)
    replica.commit()
    model.weight.requires_grad_(False), model.bias.requires_grad_(True)
    replica.roll_back()
    assert (exactly(optimizer), model.weight.requires_grad, model.bias.requires_grad) == (before, True, False)


def freeze_by_the_step(group, folder):
    for steps in (2, 3):
        state = elasticjob.State(checkpoint_dir=folder)

        def loop(state=state, steps=steps):
            model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
            state.attach(model=model.requires_grad_(state.step >= 2))
            while state.step < steps:
                state.commit()

        Session(state._replica, state._checkpoints, None).alone(loop)
    return sharding.is_dtensor(state.model.weight) and state.model.weight.requires_grad


def test_a_script_that_sets_a_flag_by_the_step_as_it_builds_the_model_keeps_it(tmp_path):
    assert on_ranks(1, freeze_by_the_step, tmp_path) == [True]
