"""No rank commits, or stays a holder of garbage, after a collective that another rank has aborted.

Rank 0 aborts in place of taking part. Rank 1 is never told, and its collective ends without an error.
"""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import elasticjob
from elasticjob.training.errors import Interrupted
from elasticjob.training.round import Round
from elasticjob.training.session import Session
from tests.support.ranks import on_ranks
from tests.unit.training.groups.like_nccl import LikeNccl


def train(group, abort_at, options=()):
    """Returns what the rank is left with, and the error that it reports to its agent."""
    group._connections = group._sockets.connections(group._peers)
    store = group.store("like-nccl")
    spared = group._sockets.connections(group._peers) - group._connections
    group._sockets._old.update(f"socket:[{inode}]" for inode in spared)
    backend, reached = LikeNccl(group, store), []
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu", 2.0)
    state = elasticjob.State(model=model, optimizer=optimizer, scaler=scaler, total=torch.zeros(1))

    def abort_if_due():
        if group.rank == 0 and (reached[-1], state.step) == abort_at:
            group.abort()
            raise Interrupted

    def loop():
        reached.append("the check of shapes")
        with mock.patch("torch.distributed._broadcast_coalesced", broadcast):
            ddp = DistributedDataParallel(model, process_group=backend)
        while state.step < 3:
            reached.append("backward")
            optimizer.zero_grad()
            scaler.scale(ddp(torch.ones(1)).sum()).backward()
            if "checks its gradient" in options and model.weight.grad.abs() > 100:
                raise ValueError("the gradient has exploded")
            if "overflows" in options and model.weight.grad.abs() > 100:
                model.weight.grad.fill_(float("inf"))
            scaler.step(optimizer)
            scaler.update()
            reached.append("after the step")
            if "logs before the commit" in options:
                state.total += 1
                dist.all_reduce(state.total, group=backend)
            elif group.rank == 0:
                abort_if_due()
            state.commit()

    def broadcast(process_group, tensors, *_):
        reached.append("the first broadcast")
        for tensor in tensors:
            process_group.broadcast([tensor], dist.BroadcastOptions())

    backend.before_collective = abort_if_due
    answers = {
        "next_round.side_effect": [Round(1, 0, group, state._replica, {}, []), None],
        "may_yet_change.return_value": False,
    }
    agent = mock.Mock(leave=None, **answers)
    with mock.patch("elasticjob.training.session.AgentChannel", return_value=agent), mock.patch.object(group, "form"):
        try:
            Session(state._replica, state._checkpoints, None).with_agent("", loop)
            error = None
        except SystemExit:
            error = agent.next_round.call_args.args[0]
    held = (state.step, model.weight.item(), scaler.get_scale()) if state._replica.holds else "dirty"
    return held, error


def test_without_an_abort_it_trains_as_usual():
    assert on_ranks(2, train, None, ["logs before the commit"]) == [((3, -3.0, 2.0), None)] * 2


@pytest.mark.parametrize(
    ("abort_at", "options", "held"),
    [
        (("backward", 2), [], (2, -2.0, 2.0)),
        (("backward", 2), ["overflows"], (2, -2.0, 2.0)),
        (("backward", 2), ["checks its gradient"], (2, -2.0, 2.0)),
        (("the check of shapes", 0), [], (0, 0.0, 2.0)),
        (("the first broadcast", 0), [], (0, 0.0, 2.0)),
        (("after the step", 2), [], (3, -3.0, 2.0)),
        (("after the step", 2), ["logs before the commit"], "dirty"),
    ],
    ids=[
        "it does not step on garbage",
        "nor commit a step that a scaler skipped for it",
        "nor fail for the script's own check",
        "nor for DDP's",
        "the loss of rank 0 in the first step leaves it a holder",
        "a step with no collective after it is committed",
        "one with an aborted collective after it is not",
    ],
)
def test_a_rank_that_has_not_heard_of_the_abort(abort_at, options, held):
    own, reported_error = on_ranks(2, train, abort_at, options)[1]
    assert own == held
    assert reported_error, "it pauses, and leaves it to the operator to say whose fault that was"
