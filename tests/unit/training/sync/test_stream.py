"""A newcomer keeps up with a holder's steps, and the hand-over sends only what it has got wrong."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

from elasticjob.training.model_state import digests
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.sync import handover
from elasticjob.training.sync.stream import sender
from elasticjob.training.sync.stream.receiver import Receiver
from tests.support.ranks import on_ranks

OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "Nesterov": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, nesterov=True, foreach=True),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "Adagrad": torch.optim.Adagrad,
}


def make_replica(kind, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Conv2d(64, 64, 3) for _ in range(4)))
    model[1].to(memory_format=torch.channels_last)
    replica = Replica()
    replica.put("model", model)
    replica.put("optimizer", OPTIMIZERS[kind](model.parameters()))
    return replica


def stream(holder, newcomer, steps, after_step=lambda: None):
    """In two stripes, of which each update adds one parameter."""
    receiver, optimizer = Receiver(newcomer, "127.0.0.1"), holder.parts["optimizer"]
    senders = [
        sender.Sender(holder, own, [receiver.invitation]) for own in sender.stripes(sender.trained_sizes(holder), 2)
    ]
    holder.begin(1)
    with ThreadPoolExecutor() as pool:
        caught_up = pool.submit(receiver.catch_up, 2)
        for _ in range(steps):
            holder.parts["model"](torch.randn(1, 64, 9, 9)).square().sum().backward()
            optimizer.param_groups[0]["lr"] *= 0.5
            for each in senders:
                each.before_update(optimizer)
                each._unsent.join()
            optimizer.step()
            optimizer.zero_grad()
            after_step()
            holder.commit()
        for each in senders:
            each.finish()
        caught_up.result()
    receiver.finish()


def hand_over(group, kind, twist):
    """Each rank plays both parts of the stream, and then keeps its own."""
    sender._LEAST_BYTES = sender._MOST_BYTES = 1
    holder, newcomer = make_replica(kind, 0), make_replica(kind, 1)
    first = holder.parts["model"][0].weight
    stream(holder, newcomer, 1 if twist == "cut short" else 5, lambda: twist == "clamped" and first.data.clamp_(min=0))
    if twist == "a step behind":
        holder.commit()
    replica, sizes, broadcast = (holder, newcomer)[group.rank], [], dist.broadcast
    dist.broadcast = lambda data, *rest, **more: sizes.append(data.nbytes) or broadcast(data, *rest, **more)
    handover.synchronize(replica, None, 0, None)
    for part in ("model", "optimizer"):
        tree = replica.parts[part].state_dict()
        torch.testing.assert_close(
            tree.get("state", tree), (own := holder.parts[part].state_dict()).get("state", own), rtol=0, atol=0
        )
    return sizes.count(first.nbytes), replica.step == holder.step


@pytest.mark.parametrize(
    ("kind", "twist", "tensors_sent"),
    [
        *((kind, "", 0) for kind in OPTIMIZERS),
        ("AdamW", "clamped", 3),
        ("SGD", "cut short", 2),
        ("SGD", "a step behind", 4),
    ],
)
def test_the_newcomer_ends_with_the_holders_very_bits(kind, twist, tensors_sent):
    assert on_ranks(2, hand_over, kind, twist) == [(tensors_sent, True)] * 2


def test_a_holder_gives_up_on_a_newcomer_that_does_not_read(caplog):
    holder = make_replica("SGD", 0)
    holder.parts["model"](torch.randn(1, 64, 9, 9)).sum().backward()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stream = sender.Sender(holder, list(sender.trained_sizes(holder)), [silent.getsockname()])
        for _ in range(200):
            stream.before_update(holder.parts["optimizer"])
    assert caplog.text.count("can't keep up") == 1


def test_stripes_have_every_parameter_once_and_are_even():
    chance = random.Random(0)
    for _ in range(100):
        sizes = {place: chance.randint(1, 1000) for place in range(chance.randint(1, 40))}
        stripes = sender.stripes(sizes, chance.randint(1, len(sizes)))
        totals = [sum(sizes[place] for place in stripe) for stripe in stripes]
        assert sorted(place for stripe in stripes for place in stripe) == list(sizes)
        assert 0 < min(totals) >= max(totals) - max(sizes.values())


def test_checksums_tell_apart_constants_equally_sparse_masks_and_roundings_that_cancel():
    chance = torch.Generator().manual_seed(0)
    masks = [(torch.randperm(1 << 14, generator=chance) < 1000).float() for _ in range(200)]
    rounded = torch.ones(1 << 14)
    rounded.view(torch.int32)[[7, 7000]] += torch.tensor([1, -1], dtype=torch.int32)
    tensors = [*masks, rounded, torch.ones(1 << 14), torch.zeros(1 << 14)]
    assert len({digests.checksum([tensor]) for tensor in tensors}) == len(tensors)
    assert digests.checksum([rounded.view(128, 128).t()]) == digests.checksum([rounded.view(128, 128).t().contiguous()])
