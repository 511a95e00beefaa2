"""A value that differs by rank is followed to the loss through branches that have not run, and no further."""

import cProfile

import pytest
import torch
from torch import nn

from elasticjob.training.frameworks.checks import taint

mean = 1.0


def is_low():
    return mean < 0


class Model(nn.Module):
    mean, is_late, kept = 1.0, False, 1.0

    @property
    def scale(self):
        return 1 / self.mean


def in_a_branch(self, loss):
    if self.is_late:
        loss = loss / self.mean
    return loss


def as_a_condition(self, loss):
    weight = 1
    if is_low():
        weight = 0
    return loss * weight


def through_a_property(self, loss):
    return loss * self.scale**self.is_late


def through_another_attribute(self, loss):
    result, other = loss * self.kept, {}
    other["mean"] = self.mean
    self.kept = other["mean"] if self.is_late else 1
    return result


def in_place(self, loss):
    loss.mul_(mean if self.is_late else 1)
    return loss


def only_in_a_log(self, loss):
    self.mean = 0.9 * self.mean + 0.1 * loss.item()
    shown = round(self.mean, 2)
    if not is_low():
        print(shown)
    return loss.mean()


def as_a_name_of_something_else(self, loss):
    mean = output = torch.distributions.Normal(loss, 1)
    return output.mean + mean.mean


def of_a_result(self, loss):
    return torch.distributions.Normal(loss, 1).mean


@torch.no_grad()
def shown(model):
    return mean


def through_a_decorated_helper(self, loss):
    print(shown(self))
    return loss


def beside_the_loss(self, loss):
    return {"loss": loss, "mean": self.mean}


HARMLESS = [only_in_a_log, as_a_name_of_something_else, of_a_result, through_a_decorated_helper, beside_the_loss]
USING = [in_a_branch, as_a_condition, through_a_property, through_another_attribute, in_place]


@pytest.mark.parametrize("forward", [*USING, *HARMLESS])
def test_only_a_value_that_can_reach_the_result_is_reported(forward):
    model, functions = type("Own", (Model,), {"forward": forward})(), {}
    with taint.tracing(functions):
        model(torch.ones(()))
    assert bool(taint.find_use(functions, {"mean", ".mean"})) is (forward in USING)


def test_a_profiler_hides_no_function_and_keeps_running():
    functions = {}
    with cProfile.Profile() as profile:
        with taint.tracing(functions):
            type("Own", (Model,), {"forward": in_a_branch})()(torch.ones(()))
        is_low()
    assert taint.find_use(functions, {".mean"})
    assert is_low.__code__ in [entry.code for entry in profile.getstats()]


def test_a_global_is_not_an_attribute_of_the_same_name():
    functions = {}
    with taint.tracing(functions):
        type("Own", (Model,), {"forward": in_a_branch})()(torch.ones(()))
    assert taint.find_use(functions, {"mean"}) is None
    assert taint.find_use(functions, {".mean"}).startswith("test_taint.py:")
