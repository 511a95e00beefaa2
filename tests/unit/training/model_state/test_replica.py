"""What a broken step leaves behind, and what a restored state keeps of the script's own references."""

import io
from collections import Counter, deque

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CyclicLR, ExponentialLR, StepLR

import elasticjob
from elasticjob.training.model_state import snapshot
from elasticjob.training.steps import StepTracker
from tests.support.ranks import on_ranks


class Meter:
    def __init__(self, size=1):
        self.count, self.total = 0, torch.zeros(size)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, saved):
        self.count = saved["count"]
        self.total.copy_(saved["total"])


class Script:
    """It holds its own reference to everything that it gives to the State."""

    def __init__(self):
        self.model = nn.Linear(2, 2)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.schedulers = [StepLR(self.optimizer, 1, 0.5), ExponentialLR(self.optimizer, 0.9)]
        self.average, self.meter, self.best = torch.zeros(2), Meter(), torch.tensor(0.0)
        self.nested = {"heads": (nn.Linear(1, 1),), "average": [self.average], "meters": {1: self.meter}}
        self.losses, self.seen, self.recent, self.counts = [], set(), deque(maxlen=2), Counter()
        self.given = {name: part for name, part in vars(self).items() if name not in ("average", "meter")}
        self.state = elasticjob.State(**self.given)
        self.replica = self.state._replica

    def change_all_but_the_parameters(self):
        for scheduler in self.schedulers:
            scheduler.step()
        for tensor in (self.average, self.best, self.meter.total):
            tensor += 1
        self.meter.count += 1
        for add in (self.losses.append, self.seen.add, self.recent.append):
            add(self.meter.count)
        self.counts["steps"] += 1

    def facts(self):
        tensors = [tensor.tolist() for tensor in (self.average, self.best, self.meter.total)]
        values = [list(part) for part in (self.losses, self.seen, self.recent, self.counts.items())]
        schedule = [scheduler.last_epoch for scheduler in self.schedulers], self.optimizer.param_groups[0]["lr"]
        return tensors, values, schedule, self.meter.count, self.model.training

    def assert_the_state_has_its_own_objects(self):
        assert all(getattr(self.state, name) is part for name, part in self.given.items())
        assert self.nested["average"][0] is self.average
        assert self.nested["meters"][1] is self.meter
        assert self.schedulers[0].optimizer is self.optimizer


def through_a_file(tree):
    torch.save(tree, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture
def trained():
    script = Script()
    script.replica.begin(1)
    script.optimizer.step()
    script.change_all_but_the_parameters()
    script.replica.commit()
    return script


def test_a_broken_step_leaves_nothing_behind_in_any_part(trained):
    before = trained.facts()
    trained.model(torch.ones(2)).sum().backward()
    trained.change_all_but_the_parameters()
    trained.model.eval()
    trained.state.added, trained.state.losses = 1, ["another list"]
    for _ in range(2):
        trained.replica.roll_back()
        assert (trained.facts(), trained.replica.holds, trained.model.weight.grad) == (before, True, None)
    assert not hasattr(trained.state, "added")
    trained.assert_the_state_has_its_own_objects()


def test_a_buffer_that_began_as_none_is_rolled_back_like_any_other():
    model = nn.Module()
    model.register_buffer("mean", None)
    replica = elasticjob.State(model=model)._replica
    replica.begin(1)
    model.mean = torch.ones(1)
    replica.roll_back()
    assert model.mean is None
    model.mean = torch.ones(1)
    replica.commit()
    model.mean += 1
    replica.roll_back()
    assert model.mean.tolist() == [1]


@pytest.mark.parametrize("is_changed", [True, False])
@pytest.mark.parametrize("as_object", [True, False])
def test_a_rank_is_dirty_if_the_step_has_changed_what_was_too_large_to_copy(is_changed, as_object):
    meter = Meter(snapshot.MOST_BYTES_COPIED)
    replica = elasticjob.State(queue=meter if as_object else meter.total)._replica
    replica.begin(1)
    if is_changed:
        meter.total += 1
    for _ in range(2):
        replica.roll_back()
        assert replica.dirty is is_changed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_put_back", [True, False])
def test_a_rank_is_dirty_while_other_weights_are_swapped_in_as_for_an_evaluation(dtype, is_put_back):
    model = nn.Sequential(*(nn.Linear(9, 1) for _ in range(40)), nn.LazyLinear(1), nn.PReLU(init=torch.nan)).to(dtype)
    replica, layers = elasticjob.State(model=model)._replica, list(model[:40].parameters())
    replica.begin(1)
    for change in (lambda p: setattr(p, "data", p.data + 1), lambda p: p.data.add_(1)):  # both kinds of optimizer
        for parameter in layers:
            change(parameter)
        replica.commit()
    for _ in range(1 + is_put_back):
        for parameter in layers:
            parameter.data.neg_()
    replica.roll_back()
    assert replica.holds is is_put_back


def test_a_scheduler_that_consumes_its_state_or_holds_another_still_drives_the_optimizer():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1)
    outer = StepLR(optimizer, 100)
    outer.inner = ExponentialLR(optimizer, 0.5)
    cyclic = CyclicLR(torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1), 0.1, 1)
    replica = elasticjob.State(optimizer=optimizer, outer=outer, cyclic=cyclic)._replica
    replica.begin(1)
    for _ in range(2):
        replica.roll_back()
    optimizer.step()
    outer.inner.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_objects_and_tensors_in_lists_and_dictionaries_are_restored_in_place(trained):
    newcomer = Script()
    newcomer.replica.restore(through_a_file(trained.replica.export()))
    assert newcomer.facts() == trained.facts()
    assert torch.equal(newcomer.nested["heads"][0].weight, trained.nested["heads"][0].weight)
    newcomer.assert_the_state_has_its_own_objects()


def test_a_checkpoint_that_has_those_as_plain_values_still_opens(trained):
    objects = {name: trained.given[name].state_dict() for name in ("model", "optimizer")}
    values = {name: part for name, part in trained.given.items() if name not in objects}
    newcomer = Script()
    tree = newcomer.replica.upgrade(through_a_file({"step": 1, "sampling": None, "objects": objects, "values": values}))
    newcomer.replica.check_fit(tree, "the checkpoint")
    newcomer.replica.restore(tree)
    assert newcomer.facts() == trained.facts()
    newcomer.assert_the_state_has_its_own_objects()


def test_values_that_share_memory_only_in_a_new_process_do_not_overwrite_each_other():
    def state(model, best, rows):
        return elasticjob.State(model=model, best=best, rows=rows, same=[model.weight])

    old, new = nn.Linear(1, 1), nn.Linear(1, 1)
    donor = state(old, {name: tensor + 1 for name, tensor in old.state_dict().items()}, [[1], [2]])
    newcomer = state(new, dict(new.state_dict()), [[]] * 2)
    newcomer._replica.restore(through_a_file(donor._replica.export()))
    torch.testing.assert_close(newcomer._replica.export(), donor._replica.export())
    assert newcomer.same[0] is new.weight


def test_a_large_integer_buffer_is_rolled_back_and_a_changed_quantized_weight_makes_the_rank_dirty():
    model = nn.Linear(1, 1)
    for name in ("counts", "qweight"):
        model.register_buffer(name, torch.zeros(2 << 20, dtype=torch.uint8))
    replica = elasticjob.State(model=model)._replica
    replica.begin(1)
    model.counts.data[5] += 1
    model.qweight += 0  # as in DDP's first broadcast
    replica.roll_back()
    assert (replica.holds, model.counts.any()) == (True, False)
    model.qweight += 1
    replica.roll_back()
    assert replica.dirty


def broadcast_buffers(group):
    model = nn.Linear(1, 1)
    for name in ("counts", "qweight"):
        model.register_buffer(name, torch.zeros(1, dtype=torch.int32))
    with StepTracker(elasticjob.State(model=model)._replica, group).watching(None):
        ddp = nn.parallel.DistributedDataParallel(model)
        for buffer in model.buffers():
            buffer.fill_(group.rank)
        ddp(torch.ones(1))
    return model.counts.item(), model.qweight.item()


def test_ddp_does_not_write_to_quantized_weights_in_a_step():
    assert on_ranks(2, broadcast_buffers) == [(0, 0), (0, 1)]


class FourBits(nn.Linear):
    """Like bitsandbytes' layer, it lists a scale that it does not load."""

    quant_state = None

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.absmax"] = torch.ones(1)


def test_a_quantized_layer_inside_another_module_is_restored_but_not_from_another_model():
    donor, newcomer = (elasticjob.State(model=nn.ModuleDict({"lm": FourBits(2, 2)}))._replica for _ in range(2))
    newcomer.restore(tree := donor.export())
    torch.testing.assert_close(newcomer.export()["objects"], tree["objects"], rtol=0, atol=0)
    del tree["objects"]["model"]["lm.bias"]
    with pytest.raises(RuntimeError, match="Missing key"):
        newcomer.restore(tree)
