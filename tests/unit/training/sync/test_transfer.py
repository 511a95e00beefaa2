"""Sending a replica to some ranks, while others only take part in the broadcast."""

import pytest
import torch
from torch import nn

import elasticjob
from elasticjob.training.model_state import trees
from elasticjob.training.sync import transfer
from tests.support import resizable
from tests.support.ranks import on_ranks

DONOR, RECEIVER, UP_TO_DATE = 1, 2, 0


def replica_with(mark, trained):
    """Every tensor and value depends on the mark. Only an optimizer that has stepped has moments."""
    torch.manual_seed(mark)
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    if trained:
        model(torch.rand(2, 300)).sum().backward()
        optimizer.step()
    extras = {"oddments": resizable.oddments("cpu", mark), "sparse": (mark * torch.eye(3)).to_sparse(), "best": mark}
    replica = elasticjob.State(model=model, optimizer=optimizer, **extras)._replica
    replica.step = mark
    return replica


def assert_equal(replica, expected):
    torch.testing.assert_close(replica.export(), expected.export(), rtol=0, atol=0)


def exchange(group, chunk):
    transfer._CHUNK = chunk
    replica = replica_with(group.rank, trained=group.rank != RECEIVER)
    weight = replica.parts["model"][0].weight
    address = weight.data_ptr()
    if group.rank == DONOR:
        transfer.send(replica)
    else:
        (transfer.receive if group.rank == RECEIVER else transfer.relay)(replica, DONOR)
    assert_equal(replica, replica_with(UP_TO_DATE if group.rank == UP_TO_DATE else DONOR, trained=True))
    assert replica.parts["model"][1].weight is weight, "tied weights stay tied"
    assert weight.data_ptr() == address, "an optimizer or a CUDA graph may refer to that memory"
    return replica.dirty


@pytest.mark.parametrize("chunk", [transfer._CHUNK, 50_000], ids=["whole", "in chunks"])
def test_only_the_receiver_changes_and_it_gets_every_kind_of_tensor_in_place(chunk):
    assert on_ranks(3, exchange, chunk) == [rank == RECEIVER for rank in range(3)]


def receive_into_another_script(group):
    replica = replica_with(group.rank, trained=True)
    if group.rank == 0:
        with pytest.raises(RuntimeError):  # its peer hangs up
            transfer.send(replica)
        group.abort()
        return None
    replica.put("average", nn.Linear(1, 1))
    before = trees.copy_to_host(replica.export())
    with pytest.raises(ValueError, match="but rank 0 has") as refusal:
        transfer.receive(replica, 0)
    group.abort()
    torch.testing.assert_close(replica.export(), before)
    return str(refusal.value), replica.dirty


def test_a_state_with_other_parts_is_refused_before_anything_is_overwritten():
    message, dirty = on_ranks(2, receive_into_another_script)[1]
    assert "'average'" in message
    assert not dirty
