import math

import pytest
import torch

from elasticjob.agent.in_worker.meter import earlier_steps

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
