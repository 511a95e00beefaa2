"""The loss that a worker shares is a step's sum, without a GradScaler's factor, as a mean over the latest steps."""

from types import SimpleNamespace

import torch

from elasticjob.agent.in_worker import shared
from elasticjob.agent.in_worker.losses import Losses
from elasticjob.agent.in_worker.reports import ReportReader


def test_it_is_the_same_with_a_scaler_and_for_a_process_that_has_several_ranks(tmp_path):
    class Scaler(torch.amp.GradScaler):
        pass

    reader, scaler = ReportReader(prefix := str(tmp_path / "worker")), Scaler("cpu")
    (losses := Losses(shared.mapped(prefix), bool)).watch_scaler(SimpleNamespace(GradScaler=Scaler))
    found = [reader.loss()]
    for now, values in ((0, [1, 2]), (0.5, [1, 1]), (1, [3, 3]), (2, [1, 2, 1, 2]), (3, [1, torch.nan])):
        for value in values:
            losses.note(scaler.scale(torch.tensor(float(value))))
        losses.note(torch.ones(3))  # a backward pass with a gradient of its own
        losses.end_step(now)
        found.append(reader.loss(accumulation=2))
    assert found == [None, 3, 3, 4, 3, None]
