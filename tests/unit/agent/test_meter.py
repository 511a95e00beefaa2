import math
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from elasticjob.agent.in_worker import shared
from elasticjob.agent.in_worker.meter import Meter, earlier_steps

OPTIMIZERS = {
    "AdamW": (torch.optim.AdamW, 0, 3),
    "Adagrad": (torch.optim.Adagrad, 0, 3),
    "RMSprop": (torch.optim.RMSprop, 0, 3),
    "SGD with momentum": (lambda parameters: torch.optim.SGD(parameters, momentum=0.9), 0, math.nan),
    "SGD": (torch.optim.SGD, math.nan, math.nan),
}


@pytest.mark.parametrize(("make", "afresh", "resumed"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizer_says_where_it_began_or_that_it_does_not_know(make, afresh, resumed):
    weight = torch.ones(2, requires_grad=True)
    weight.grad, optimizer, found = torch.ones(2), make([weight]), []
    for _ in range(4):
        began_empty = not optimizer.state
        optimizer.step()
        found.append(earlier_steps(optimizer, began_empty))
    assert (found[0], found[3]) == pytest.approx((afresh, resumed), nan_ok=True)


def test_an_optimizer_with_something_else_under_that_name_does_not_know():
    assert math.isnan(earlier_steps(torch.optim.SGD([{"params": [torch.ones(1)], "step": None}]), True))


@pytest.fixture
def numbers():
    """Of a meter that watches this process's optimizers for the length of a test."""
    numbers = memoryview(bytearray(shared.SIZE)).cast("d")
    with ExitStack() as hooks:
        registry = SimpleNamespace(
            register_optimizer_step_pre_hook=lambda hook: hooks.enter_context(register_optimizer_step_pre_hook(hook)),
            register_optimizer_step_post_hook=lambda hook: hooks.enter_context(register_optimizer_step_post_hook(hook)),
        )
        Meter(numbers, on_first_step=lambda: None).watch_optimizers(registry)
        yield numbers


def test_a_resume_through_distributed_checkpoint_counts_on_and_a_subclass_counts_once(numbers):
    class Subclass(torch.optim.Adam):
        def step(self, closure=None):
            super().step(closure)

    model = torch.nn.Linear(1, 1)
    saved = get_optimizer_state_dict(model, torch.optim.Adam(model.parameters()))
    for state in saved["state"].values():
        state["step"].fill_(50)
    set_optimizer_state_dict(model, optimizer := Subclass(model.parameters()), saved)
    model(torch.ones(1)).backward()
    for _ in range(30):
        optimizer.step()
    assert (numbers[shared.RESUMED_FROM], numbers[shared.STEPS]) == (50, 30)

    torch.optim.Adam(model.parameters()).step()  # another phase, whose count the next start may or may not have
    assert math.isnan(numbers[shared.RESUMED_FROM])
