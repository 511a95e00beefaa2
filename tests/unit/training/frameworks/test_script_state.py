"""What a script keeps outside its model is handed over if it is plain, and is named if it is not."""

import copy
import enum
import functools
import itertools
import json
import operator
import pickle
import random
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

from elasticjob.training.frameworks.script_state import attributes
from elasticjob.training.frameworks.script_state.state import ScriptState


class Callback:
    def __init__(self, **fields):
        vars(self).update(fields)


def followed(model=None, **fields):
    callback = Callback(**fields)
    return callback, ScriptState([callback], [model or nn.Linear(1, 1)])


def through_a_checkpoint(changes):
    return attributes.decode(json.loads(json.dumps(attributes.encode(changes))))


@pytest.mark.parametrize("send", [lambda changes: pickle.loads(pickle.dumps(changes)), through_a_checkpoint])
def test_only_what_training_has_changed_goes_to_another_rank(send):
    (donor, given), (newcomer, taken) = (
        followed(rank=rank, patience=0, best=None, flops=0, log={"train": defaultdict(list)}, count=torch.tensor(0))
        for rank in (0, 1)
    )
    donor.log["train"]["loss"].append(0.5)
    donor.count += 3
    new = {"phase": "late", "recent": deque([1, (2, "3")], 2), "seen": Counter({7: 2}), "losses": [torch.tensor(0.25)]}
    vars(donor).update(patience=2, best=numpy.float32(0.5), flops=0.0, **new)
    log = newcomer.log
    taken.attributes.restore(send(given.attributes.changes()))
    assert vars(newcomer) == vars(donor) | {"rank": 1}
    assert (type(newcomer.flops), newcomer.recent.maxlen, newcomer.log is log) == (float, 2, True)
    assert (newcomer.log["train"]["other"], given.find_unportable(is_thorough=True)) == ([], None)


@pytest.mark.parametrize("send", [lambda changes: pickle.loads(pickle.dumps(changes)), through_a_checkpoint])
def test_the_inner_tables_of_a_defaultdict_keep_their_defaults_on_another_rank(send):
    (donor, given), (newcomer, taken) = (followed(best=defaultdict(lambda: defaultdict(lambda: 9))) for _ in range(2))
    donor.best["eval"]["loss"], donor.best["steps"] = 2, 5
    taken.attributes.restore(send(given.attributes.changes()))
    assert newcomer.best == {"eval": {"loss": 2}, "steps": 5}
    assert newcomer.best["eval"]["error"] == 9


def test_what_a_broken_step_or_evaluation_has_left_is_taken_back():
    callback, state = followed(steps=0, best=None, outputs=[], history=[])
    callback.steps = 1
    callback.history.append(1)
    committed = copy.deepcopy(state.attributes.changes())
    callback.steps, callback.best = 2, 0.5
    callback.history.append(2)
    callback.outputs.append(torch.ones(3))
    state.attributes.restore(committed)
    assert vars(callback) == {"steps": 1, "best": None, "outputs": [], "history": [1]}


def test_the_counts_of_submodules_helpers_and_closures_are_followed():
    calls = 0

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self):
            nonlocal calls
            calls, self.calls = calls + 1, self.calls + 1

    model = nn.Sequential(Counting(), nn.Dropout(0.1))
    callback, state = followed(model, helper=Callback(level=1))
    go_back = state.attributes.remember()
    model[0]()
    model[1].p, callback.helper.level, callback.new = 0.5, 2, 1
    go_back()
    assert (calls, model[0].calls, model[1].p, callback.helper.level, hasattr(callback, "new")) == (0, 0, 0.1, 1, False)


class Stage(enum.Enum):
    ONE, TWO = 1, 2


def a_scheduler():
    return torch.optim.lr_scheduler.StepLR(torch.optim.SGD(nn.Linear(1, 1).parameters(), 1), 1)


def replace_item(table):
    table[2000] = 1


CHANGES = {
    "a reference model": (lambda: nn.Linear(2, 2), lambda it: it.load_state_dict(nn.Linear(2, 2).state_dict())),
    "an average, through .data": (lambda: nn.Linear(2, 2), lambda it: it.weight.data.mul_(0.9)),
    "a tensor in a dictionary": (lambda: {"mean": torch.zeros(3)}, lambda it: it["mean"].add_(1)),
    "a copy of many weights": (lambda: [torch.zeros(2) for _ in range(300)], lambda it: it[150].data.add_(1)),
    "a queue of tensors": (list, lambda it: it.append(torch.ones(2))),
    "an array": (lambda: numpy.zeros(5), lambda it: it.fill(1)),
    "a helper's tensor": (lambda: Callback(mean=torch.zeros(2)), lambda it: setattr(it, "mean", torch.ones(2))),
    "a loss that is swapped": (lambda: Callback(loss=abs), lambda it: setattr(it, "loss", round)),
    "a teacher that is made later": (Callback, lambda it: setattr(it, "teacher", nn.Linear(1, 1))),
    "a generator of NumPy's": (lambda: numpy.random.default_rng(0), lambda it: it.uniform()),
    "a generator of torch's": (torch.Generator, lambda it: torch.rand(1, generator=it)),
    "a scheduler that it steps itself": (a_scheduler, lambda it: it.optimizer.step() or it.step()),
    "a stage": (lambda: Callback(stage=Stage.ONE), lambda it: setattr(it, "stage", Stage.TWO)),
    "a new helper": (Callback, lambda it: setattr(it, "meter", Callback())),
    "the middle of a long list": (lambda: [0] * 4000, replace_item),
}


@pytest.mark.parametrize(("make", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_that_cannot_be_handed_over_is_named(make, change):
    callback, state = followed(kept=make())
    assert state.find_unportable(is_thorough=True) is None
    change(callback.kept)
    assert state.find_unportable(is_thorough=True)


@pytest.mark.parametrize(("first", "is_persistent"), [(None, True), (None, False), (torch.zeros(2), False)])
def test_a_buffer_that_a_new_process_would_not_load_is_named_and_a_held_rank_gets_it_back(first, is_persistent):
    def start():
        model = nn.Sequential(nn.Linear(1, 1))
        model[0].register_buffer("mean", first, is_persistent)
        return model, followed(model)[1]

    (model, state), (resumed, restored) = start(), start()
    model.bfloat16()
    assert state.find_unportable(is_thorough=True) is None
    model[0].mean = torch.ones(2)
    assert state.find_unportable(is_thorough=True) == "the buffer 0.mean"
    restored.restore(state.export())
    assert (resumed[0].mean.tolist(), list(resumed.state_dict())) == ([1, 1], list(model.state_dict()))


def test_the_models_own_tensors_and_a_file_that_is_opened_later_are_no_outside_state(tmp_path):
    model = nn.Linear(2, 2)
    callback, state = followed(model, weights=list(model.parameters()), view=model.weight.detach(), file=None)
    callback.model = model
    with torch.no_grad(), (tmp_path / "log").open("w") as callback.file:
        model.weight.add_(1)
        assert state.find_unportable(is_thorough=True) is None


def test_a_held_rank_gets_all_its_own_state_back(tmp_path):
    def start():
        torch.manual_seed(0)
        return followed(
            reference=nn.Linear(2, 2),
            average={"mean": torch.zeros(2), "count": 0},
            queue=[],
            rng=random.Random(0),
            loss=abs,
        )

    before, state = start()
    before.rng.random()
    before.loss, before.late, before.paths = round, nn.Linear(1, 1), [Path("a")]
    before.reference.weight.data.mul_(2)
    before.average["mean"].add_(1)
    before.average["count"], before.queue = 1, [torch.ones(2)]
    torch.save(state.export(), tmp_path / "rank.pt")
    after, state = start()
    state.restore(torch.load(tmp_path / "rank.pt", weights_only=True))
    torch.save(state.export(), tmp_path / "rank.pt")  # a second restart must not lose it
    after, state = start()
    state.restore(torch.load(tmp_path / "rank.pt", weights_only=True))
    assert (after.loss, after.paths, after.rng.random()) == (round, before.paths, before.rng.random())
    values = ([found.reference.weight, found.average, found.queue, found.late.weight] for found in (after, before))
    torch.testing.assert_close(*values, rtol=0, atol=0)


def test_a_held_rank_gets_back_what_refers_to_a_lambda_that_it_began_with():
    def start():
        losses = [lambda: "early", lambda: "late"]
        return followed(meters={"train": defaultdict(lambda: Callback(total=0))}, losses=losses, loss=losses[0])

    before, state = start()
    before.meters["train"]["accuracy"].total, before.loss = 3, before.losses[1]
    for _ in range(2):  # a second restart must not lose it
        saved, (after, state) = state.export(), start()
        state.restore(saved)
    assert (after.meters["train"]["accuracy"].total, after.meters["train"]["other"].total) == (3, 0)
    assert after.loss is after.losses[1]
    after.loss = lambda: "made in training"
    with pytest.raises(pickle.PicklingError):
        state.export()


def test_an_iterator_that_the_scripts_methods_use_is_named_and_a_held_rank_goes_on_with_it():
    class Mixing(Callback):
        def extra(self):
            return next(self.items)

    def start(items):
        return (callback := Mixing(items=items)), ScriptState([callback], [nn.Linear(1, 1)])

    (before, saved), (after, state) = start(iter([1, 2, 3])), start(iter([1, 2, 3]))
    assert (saved.find_unportable(is_thorough=False), before.extra()) == ("Mixing.items", 1)
    state.restore(saved.export())
    assert after.extra() == 2
    with pytest.raises(pickle.PicklingError):
        start(item for item in itertools.count())[1].export()


def test_a_configuration_a_classs_counter_and_a_datasets_list_go_to_another_rank_but_its_cache_does_not():
    class Counting(Callback):
        steps = 0

    class Pairs(torch.utils.data.Dataset):
        def __init__(self):
            self.partners, self.cache = [0, 1], {}

    def start():
        loader, config = torch.utils.data.DataLoader(torch.utils.data.Subset(data := Pairs(), [0])), {"weight": 1.0}
        return data, config, ScriptState([Counting()], [nn.Linear(1, 1)], data=[loader], settings=[config])

    (data, config, given), (other_data, other_config, taken) = start(), start()
    data.partners, data.cache[0], config["weight"], Counting.steps = [1, 0], torch.ones(2), 0.5, 3
    changes, Counting.steps = given.attributes.changes(), 0
    taken.attributes.restore(changes)
    assert (other_data.partners, other_data.cache, other_config, Counting.steps) == ([1, 0], {}, config, 3)
    assert given.find_unportable(is_thorough=True) is None


def test_a_list_inside_a_tuple_is_handed_over_and_taken_back():
    (donor, given), (newcomer, taken) = (followed(stats=([], {"best": 9})) for _ in range(2))
    losses = donor.stats[0]
    losses.append(0.5)
    donor.stats[1]["best"] = 1
    taken.attributes.restore(through_a_checkpoint(given.attributes.changes()))
    assert newcomer.stats == ([0.5], {"best": 1})
    given.attributes.restore({})
    assert (donor.stats, donor.stats[0] is losses) == (([], {"best": 9}), True)


def test_a_change_to_one_element_of_a_quantized_weight_is_named():
    model = nn.Linear(1, 1)
    model.register_buffer("qweight", torch.zeros(1 << 19, dtype=torch.int32))
    _, state = followed(model)
    model.qweight.copy_(model.qweight.clone())  # as DDP's broadcast does
    assert state.find_unportable(is_thorough=True) is None
    model.qweight.data[12345] = 1
    assert state.find_unportable(is_thorough=True) == "the buffer qweight"


@pytest.mark.parametrize("path", [(), ("eval", "loss"), (0,)], ids=["an attribute", "in dictionaries", "in a list"])
def test_a_list_that_a_rank_refers_to_is_its_own_again_after_another_ranks_turn(path):
    def begin_list(number):
        own = found = [number]
        for key in reversed(path):
            found = [found] if key == 0 else {key: found}
        model.logs = found
        return own

    model = Logging()
    attributes = ScriptState([model], [model]).attributes
    to_the_start = attributes.remember()
    first = begin_list(1)
    to_first = attributes.remember()
    to_the_start()
    second = begin_list(2)
    to_second = attributes.remember()
    for go_back, own, expected in ((to_first, first, [1, 3]), (to_second, second, [2, 3])):
        go_back()
        own.append(3)
        assert functools.reduce(operator.getitem, path, model.logs) == expected


def test_a_list_in_a_list_that_a_rank_has_yet_to_change_stays_the_same_object():
    model = Logging()
    model.logs += [own := []]
    go_back = ScriptState([model], [model]).attributes.remember()
    own.append(1)
    go_back()
    own.append(2)
    assert model.logs == [[2]]


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.logs = []
