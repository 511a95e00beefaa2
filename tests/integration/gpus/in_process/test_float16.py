from unittest import mock

import pytest
import torch
from accelerate import Accelerator

from elasticjob.training.errors import Interrupted
from elasticjob.training.frameworks import accelerate
from elasticjob.training.frameworks.trainer import adapter
from elasticjob.training.scalers import forget_step, watching


def test_a_step_that_overflows_after_an_interrupted_one_counts_as_skipped():
    """Otherwise only this rank's scheduler would advance."""
    accelerator, weight = Accelerator(mixed_precision="fp16"), torch.ones(1, device="cuda", requires_grad=True)
    optimizer = accelerator.prepare(torch.optim.SGD([weight], 1))

    def interrupt(*_):
        raise Interrupted

    with watching(), optimizer.optimizer.register_step_pre_hook(interrupt):
        accelerator.backward(weight.sum())
        with pytest.raises(Interrupted):
            optimizer.step()
    forget_step([optimizer.optimizer])
    trainer = mock.Mock(optimizer=optimizer)
    with mock.patch.object(accelerate, "adopt_world"):
        adapter._Training._adopt_world(mock.Mock(_trainer=trainer))  # as at the start of a round
    accelerator.backward(weight.sum() * float("inf"))
    optimizer.step()
    assert optimizer.step_was_skipped
