"""What a script works out from its rank while it loads is found by comparing the ranks."""

import functools
import os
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


VALUES = {
    "a number": (lambda rank, _: 1 + rank, True),
    "a flag of the last rank": (lambda rank, _: rank == 3, True),
    "a number from the local rank": (lambda _, local_rank: 0.5 * local_rank, True),
    "a text": (lambda rank, _: "ab"[rank > 0], True),
    "a dictionary": (lambda rank, _: {"weights": [1, rank]}, True),
    "a large tensor without a seed": (lambda *_: torch.randn(300, 300), True),
    "an array": (lambda rank, _: np.full((100, 100), rank), True),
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


def shifted(samples, shift):
    return samples + shift


def closing_over(shift):
    return lambda samples: samples + shift


@pytest.mark.parametrize("make", [lambda shift: functools.partial(shifted, shift=shift), closing_over])
def test_a_collator_that_keeps_a_value(make):
    first, alike, other = (constants.of_a_collator(make(shift)) for shift in (0, 0, 1))
    assert (first == alike, first == other) == (True, False)


class Evaluated(Model):
    def validation_step(self, x):
        if self.is_first:
            print(x)
        self.write(x)

    def write(self, x):
        torch.save(x, f"part-{self.number}")


@pytest.mark.parametrize(("word", "is_used"), [(".number", True), (".is_first", False), (".value", False)])
def test_an_evaluation_may_use_one_only_in_a_test(word, is_used):
    found = ScriptState([model := Evaluated(1)], [model]).found
    assert constants.find_in_evaluations(found, {word}) == (word if is_used else None)
