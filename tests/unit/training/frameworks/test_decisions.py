"""A variable counts as deciding if a hook sets a rate, scales gradients or stops training while it reads that."""

import pytest
from torch import nn

from elasticjob.training.frameworks.checks.decisions import names_that_decide
from elasticjob.training.frameworks.script_state.state import ScriptState


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


class Hooks:
    def through_a_function(self, optimizer):
        set_rate(optimizer, self.by_a_function)

    def in_place(self, optimizer):
        optimizer.param_groups[0]["lr"] *= self.by_a_product

    def update(self, optimizer):
        first = optimizer.param_groups[0]
        first.update(lr=self.by_an_update)

    def schedule(self, scheduler):
        scheduler.step(self.by_a_step)

    def scale(self, model):
        for parameter in model.parameters():
            parameter.grad.div_(self.by_a_gradient)

    def stop(self, trainer):
        trainer.should_stop = self.by_a_stop

    def log(self, optimizer, logs):
        logs["lr"], logs["loss"] = optimizer.param_groups[0]["lr"], self.only_logged

    def norm(self, model, logs):
        logs["norm"] = model.weight.grad.norm() / self.only_divides


@pytest.fixture(scope="module")
def names():
    return names_that_decide(ScriptState([Hooks()], [nn.Linear(1, 1)]).found)


@pytest.mark.parametrize("way", ["a_function", "a_product", "an_update", "a_step", "a_gradient", "a_stop"])
def test_what_a_deciding_hook_reads_is_found(names, way):
    assert f"by_{way}" in names


def test_what_is_logged_beside_a_rate_or_a_norm_is_not(names):
    assert not names & {"only_logged", "only_divides"}
