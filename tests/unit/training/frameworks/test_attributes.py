from types import SimpleNamespace

import numpy
import torch

from elasticjob.training.frameworks.attributes import Numbers


def test_only_numbers_that_training_has_changed_go_to_another_rank():
    donor, newcomer = (SimpleNamespace(is_first=rank == 0, patience=0, best=None, name=str(rank)) for rank in (0, 1))
    numbers, others = Numbers([donor]), Numbers([newcomer])
    vars(donor).update(patience=2, best=numpy.float32(0.5), later=torch.tensor(1), name="changed")
    others.restore(numbers.changes())
    assert vars(newcomer) == {"is_first": False, "patience": 2, "best": 0.5, "later": 1, "name": "1"}


def test_a_broken_steps_numbers_are_taken_back():
    callback = SimpleNamespace(steps=0, best=None)
    numbers = Numbers([callback])
    callback.steps = 1
    committed = numbers.changes()
    callback.steps, callback.best = 2, 0.5
    numbers.restore(committed)
    assert vars(callback) == {"steps": 1, "best": None}
