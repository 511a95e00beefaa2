"""The measured script, a model with Adam. It trains plainly, with the library or with torchft, and logs each step."""

import itertools
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

BATCH = int(os.environ.get("BATCH", 240))
WORK = float(os.environ.get("WORK", 0))  # seconds of sleep, shared among the ranks, that stand in for an accelerator
PAUSE = float(os.environ.get("PAUSE", 0))  # and seconds that are not shared
SAVE_EVERY = int(os.environ.get("SAVE_EVERY", 0))
TURN, TURNS = map(int, os.environ.get("TURN", "0/1").split("/"))
WIDTH, LAYERS = int(os.environ.get("WIDTH", 32)), int(os.environ.get("LAYERS", 2))

torch.set_num_threads(1)
folder = Path(sys.argv[1])
model = nn.Sequential(*(layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))[:-1]
optimizer = torch.optim.Adam(model.parameters(), fused=LAYERS > 2)
data = torch.randn(20 * BATCH, WIDTH)
log = (folder / "steps" / socket.gethostname()).open("a", buffering=1)


def learn(ddp, batch, weight):
    time.sleep(PAUSE + WORK / dist.get_world_size())
    optimizer.zero_grad()
    (ddp(batch).square().mean() * weight).backward()
    optimizer.step()


def end_step(number, place=None):
    print(time.time(), *(place or (dist.get_rank(), dist.get_world_size())), os.getpid(), "-", number, file=log)
    while int(time.time() * 4) % TURNS != TURN:
        time.sleep(0.01)


def train_plainly():
    dist.init_process_group("gloo")
    checkpoint, done = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    ddp = DistributedDataParallel(model)
    epoch = BatchSampler(DistributedSampler(data), BATCH // dist.get_world_size(), drop_last=False)
    epochs = itertools.chain.from_iterable(itertools.repeat(epoch))
    for number, batch in enumerate(DataLoader(data, batch_sampler=epochs), start=done + 1):
        learn(ddp, batch, 1.0)
        if SAVE_EVERY and number % SAVE_EVERY == 0 and dist.get_rank() == 0:
            torch.save((number, model.state_dict(), optimizer.state_dict()), folder / "partial")
            (folder / "partial").replace(checkpoint)
        end_step(number)


def train_in_place():
    import elasticjob

    state = elasticjob.State(model=model, optimizer=optimizer, checkpoint_dir=folder / "saved" if LAYERS == 2 else None)
    sampler = elasticjob.Sampler(state, len(data), global_batch_size=BATCH, epochs=10**6)

    @elasticjob.run
    def train(state):
        ddp = DistributedDataParallel(model)
        for batch in DataLoader(data, batch_sampler=sampler):
            learn(ddp, batch, sampler.loss_weight)
            end_step(state.step + 1)
            state.commit()

    train(state)


def train_with_torchft():
    """All gradients are views of one tensor, so that one reduction serves them. That is quicker than its DDP."""
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    def load(saved):
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    gradients = torch.zeros(sum(sizes := [parameter.numel() for parameter in model.parameters()]))
    for parameter, gradient in zip(model.parameters(), gradients.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    timeout, is_leaving = timedelta(seconds=float(os.environ["TIMEOUT"])), threading.Event()
    store = dist.TCPStore(address := os.environ["POD_IP"], 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timeout)
    manager = torchft.Manager(
        *(group, load, lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()}),
        min_replica_size=1,
        timeout=timeout,
        connect_timeout=timeout,
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        replica_id=socket.gethostname(),
        hostname=address,
        checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
    )
    signal.signal(signal.SIGTERM, lambda *_: is_leaving.set())
    size = 1  # as of the last step, because asking would wait for the quorum
    while not is_leaving.is_set():
        manager.start_quorum()
        time.sleep(PAUSE + WORK / size)
        gradients.zero_()
        model(data[: BATCH // size]).square().mean().backward()
        manager.allreduce(gradients).wait()
        if manager.should_commit():
            optimizer.step()
            end_step(manager.current_step(), (manager.participating_rank() or 0, size := manager.num_participants()))
    manager.shutdown(wait=False)


{"Library": train_in_place, "torchft": train_with_torchft}.get(os.environ["CONTENDER"], train_plainly)()
