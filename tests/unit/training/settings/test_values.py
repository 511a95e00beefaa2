"""An edit of the optimizer or the schedule is named, since a checkpoint would override it."""

from functools import partial

import numpy
import pytest
import torch
from torch.optim import lr_scheduler

from elasticjob.training.errors import SettingsChanged
from elasticjob.training.settings import values


def settings_with(kind=torch.optim.RAdam, schedule=lr_scheduler.ConstantLR, steps=0, **options):
    (weight := torch.zeros(1, requires_grad=True)).grad = torch.ones(1)
    scheduler = schedule(optimizer := kind([weight], **options))
    for _ in range(steps):
        optimizer.step(), scheduler.step()
    return values.of_optimizers([optimizer], [scheduler])


def resume(current, first, edited="train.py"):
    values.require_same(current, {name: setting.value for name, setting in first.items()}, "out", edited)


def warm_up(step, warm):
    return min(1, step / warm)


def chained(number, optimizer):
    inner = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, number)]
    return lr_scheduler.SequentialLR(optimizer, inner, [5])


@pytest.mark.parametrize(
    ("options_of", "named"),
    [
        (lambda n: {"kind": [torch.optim.Adam, torch.optim.AdamW][n - 1]}, "the optimizer is AdamW, but was Adam"),
        (lambda n: {"betas": [n / 4, 0.9]}, "settings: betas is [0.5, 0.9], but was [0.25, 0.9]. Take"),
        (lambda n: {"lr": torch.tensor(n / 2)}, "group 1 is 1.0, but was 0.5"),
        (lambda n: {"kind": torch.optim.Adam, "amsgrad": n == 2}, "amsgrad is true"),
        (lambda n: {"schedule": [lr_scheduler.ConstantLR, lr_scheduler.LinearLR][n - 1]}, "scheduler is LinearLR"),
        (lambda n: {"schedule": lambda o: lr_scheduler.MultiStepLR(o, numpy.array([n, 9]))}, "milestones"),
        (lambda n: {"schedule": lambda o: lr_scheduler.LambdaLR(o, partial(warm_up, warm=n))}, "warm is 2"),
        (lambda n: {"schedule": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / n)}, "scheduler's n is 2"),
        (lambda n: {"schedule": partial(chained, n)}, "_schedulers[1]'s T_max is 2"),
    ],
)
def test_an_edit_is_named(options_of, named):
    first, again, edited = (settings_with(**options_of(number)) for number in (1, 1, 2))
    resume(again, first)
    with pytest.raises(SettingsChanged) as refusal:
        resume(edited, first)
    assert named in str(refusal.value)


def test_a_script_that_has_loaded_its_own_optimizer_or_only_made_it_faster_is_not_refused():
    first = settings_with(schedule=lambda optimizer: lr_scheduler.StepLR(optimizer, 1))
    later = settings_with(schedule=lambda optimizer: lr_scheduler.StepLR(optimizer, 1), steps=2, foreach=True)
    resume(later, first)
    assert "lr" in later


def test_a_setting_that_may_vary_is_refused_only_after_an_edit_which_is_named(caplog):
    first, later = (values.varying(settings_with(lr=rate)) for rate in (0.1, 0.2))
    resume(later, first, edited=None)
    assert "although lr is 0.2, but was 0.1" in caplog.text
    with pytest.raises(SettingsChanged, match="Take back the edit of the container"):
        resume(later, first, edited="the container")
