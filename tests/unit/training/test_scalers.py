from types import SimpleNamespace

import pytest
import torch

import elasticjob
from elasticjob.training.errors import Interrupted
from elasticjob.training.groups.group import Group
from elasticjob.training.groups.scope import Phase
from elasticjob.training.steps import StepTracker


@pytest.mark.parametrize("in_the_state", [True, False])
@pytest.mark.parametrize("fused", [True, False])
def test_the_update_after_a_step_that_was_broken_off_in_the_scaler_is_an_ordinary_one(in_the_state, fused):
    weight, scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], lr=1, fused=fused)
    replica = elasticjob.State(optimizer=optimizer, **{"scaler": scaler} if in_the_state else {})._replica
    replica.begin(1)

    def step(tracker):
        with tracker.watching(SimpleNamespace(vote=tracker.verifier.verify)):
            scaler.scale(weight.sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    group = Group({"MASTER_ADDR": "", "MASTER_PORT": 0, "RANK": 0, "WORLD_SIZE": 2})
    group.scope.enter(Phase.STOPPING)  # a peer is lost after the reduction
    with pytest.raises(Interrupted):
        step(broken := StepTracker(replica, group))
    broken.undo()
    step(StepTracker(replica, None))
    assert weight.item() == -1
