"""What a script works out from its rank while it loads is found by comparing the ranks."""

import functools
import os
import time
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from elasticjob.training.frameworks.checks import constants
from elasticjob.training.frameworks.script_state.state import ScriptState

PROCESSES = [(0, 0), (1, 1), (2, 0), (3, 1)]  # each with its rank and its local rank


class Model(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value, self.dropout = value, nn.Dropout(0.1)

    def forward(self, x):
        return x * self.value


def differing(make):
    rows = []
    for rank, local_rank in PROCESSES:
        with mock.patch.dict(os.environ, LOCAL_RANK=str(local_rank)):
            rows.append(constants.of_the_script(ScriptState([model := make(rank, local_rank)], [model])))
    return {name for _, name in constants.differing(rows)}


def shifted(samples, shift):
    return samples + shift


def closing_over(shift):
    return lambda samples: samples + shift


VALUES = {
    "a number": (lambda rank, _: 1 + rank, True),
    "a flag of the last rank": (lambda rank, _: rank == 3, True),
    "a number from the local rank": (lambda _, local_rank: 0.5 * local_rank, True),
    "a text": (lambda rank, _: "ab"[rank > 0], True),
    "a dictionary": (lambda rank, _: {"weights": [1, rank]}, True),
    "a large tensor without a seed": (lambda *_: torch.randn(300, 300), True),
    "an array": (lambda rank, _: np.full((100, 100), rank), True),
    "a closure": (lambda rank, _: closing_over(rank), True),
    "a partial": (lambda rank, _: functools.partial(shifted, shift=rank), True),
    "the same closure": (lambda *_: closing_over(1), False),
    "a time": (lambda rank, _: [time.time() + rank, f"run-20300101-12000{rank}"], False),
    "the same number": (lambda *_: 1, False),
    "the same tensor": (lambda *_: torch.arange(90_000.0), False),
    "a sparse tensor": (lambda *_: torch.eye(3).to_sparse(), False),
    "the local rank": (lambda _, local_rank: local_rank, False),
    "a device": (lambda _, local_rank: f"cuda:{local_rank}", False),
}


@pytest.mark.parametrize(("value", "differs"), VALUES.values(), ids=VALUES)
def test_an_attribute(value, differs):
    assert differing(lambda *ranks: Model(value(*ranks))) == ({"value"} if differs else set())


def test_only_what_the_script_mentions_counts_but_for_a_librarys_settings():
    def make(rank, _):
        model = Model(1)
        vars(model).update(unused=rank)
        model.dropout.p = rank / 10
        return model

    assert differing(make) == {"p"}


class Collator:
    def __init__(self, used=0, unused=0):
        self.used, self.unused = used, unused

    def __call__(self, samples):
        return self.shift(samples)

    def shift(self, samples):
        return samples + self.used


COLLATORS = {
    "a partial": (lambda shift: functools.partial(shifted, shift=shift), True),
    "a closure": (closing_over, True),
    "an object": (Collator, True),
    "a method": (lambda shift: Collator(shift).shift, True),
    "an attribute that it does not use": (lambda shift: Collator(unused=shift), False),
}


@pytest.mark.parametrize(("make", "differs"), COLLATORS.values(), ids=COLLATORS)
def test_a_collator_that_keeps_a_value(monkeypatch, make, differs):
    monkeypatch.setenv("LOCAL_RANK", "0")
    first, alike, other = (constants.of_collators([make(shift)]) for shift in (0, 0, 1))
    assert (constants.differing([first, alike]), bool(constants.differing([first, other]))) == (set(), differs)


class Hooked(Model):
    def validation_step(self, x):
        if self.is_first:
            print(x, self.shown)
        self.save(x)

    def save(self, x):
        torch.save(x, f"part-{self.part}")

    def on_train_epoch_start(self):
        torch.manual_seed(self.seed)
        torch.save(self.folder, f"epoch-{self.number}")

    def on_train_start(self):
        torch.manual_seed(self.first_seed)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("part", "validation_step uses Hooked.part"),
        ("seed", "on_train_epoch_start uses Hooked.seed"),
        *((name, None) for name in ("is_first", "shown", "folder", "number", "first_seed", "value")),
    ],
)
def test_what_an_evaluation_or_a_hook_may_do_with_one(name, use):
    vars(model := Hooked(1)).update(part=1, seed=1, is_first=True, shown=1, folder="a", number=1, first_seed=1)
    script = ScriptState([model], [model])
    script.constants_by_rank = {("Hooked 1", name)}
    assert constants.find_use(script) == use
