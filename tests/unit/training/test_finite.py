"""Gradients that are not finite raise before the optimizer, unless something else is about to deal with them."""

import pytest
import torch

from elasticjob.training.errors import StepNotFinite
from elasticjob.training.finite import FiniteGradients
from elasticjob.training.model_state.replica import Replica


class Careful(torch.optim.SGD):
    def step(self):
        pass


class MoreCareful(Careful):
    pass


class Plain(torch.optim.SGD):
    pass


def optimizer_with(gradient, kind=torch.optim.SGD):
    (parameter := torch.zeros(gradient.shape, dtype=gradient.dtype, requires_grad=True)).grad = gradient
    return kind([parameter, torch.zeros(1, requires_grad=True)])


def check(optimizer):
    (finite := FiniteGradients(Replica())).begin_check(optimizer)
    finite.end_check(optimizer)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "make", [torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.to_sparse, torch.Tensor.cfloat]
)
def test_one_bad_number_is_found(value, make):
    with pytest.raises(StepNotFinite, match="step 1 "):
        check(optimizer_with(make(torch.tensor([1, value, 1])), Plain))


def test_there_is_no_alarm_for_a_spike_a_fused_overflow_or_the_scripts_own_care():
    spike, bad = torch.full([9], 3e38), torch.tensor([torch.nan])
    fused, hooked, careful = optimizer_with(bad), optimizer_with(bad), optimizer_with(bad, MoreCareful)
    fused.found_inf = torch.ones(())
    hooked.register_step_pre_hook(lambda *_: None)
    assert [check(optimizer) for optimizer in (optimizer_with(spike), fused, hooked, careful)] == [None] * 4
