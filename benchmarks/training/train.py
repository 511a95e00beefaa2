"""The measured script: a small DDP model with Adam, with or without the library. It logs as the tests' probe does."""

import itertools
import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

BATCH = 240
WORK = float(os.environ.get("WORK", 0))  # seconds of sleep, shared among the ranks, that stand in for an accelerator
SAVE_EVERY = int(os.environ.get("SAVE_EVERY", 0))
TURN, TURNS = map(int, os.environ.get("TURN", "0/1").split("/"))
WIDTH = int(os.environ.get("WIDTH", 32))

torch.set_num_threads(1)
folder = Path(sys.argv[1])
model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
optimizer = torch.optim.Adam(model.parameters())
data = torch.randn(20 * BATCH, WIDTH)
log = (folder / "steps" / socket.gethostname()).open("a", buffering=1)


def learn(ddp, batch, weight):
    time.sleep(WORK / dist.get_world_size())
    optimizer.zero_grad()
    (ddp(batch).square().mean() * weight).backward()
    optimizer.step()


def end_step(number):
    print(time.time(), dist.get_rank(), dist.get_world_size(), os.getpid(), "-", number, file=log)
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

    state = elasticjob.State(model=model, optimizer=optimizer, checkpoint_dir=folder / "saved")
    sampler = elasticjob.Sampler(state, len(data), global_batch_size=BATCH, epochs=10**6)

    @elasticjob.run
    def train(state):
        ddp = DistributedDataParallel(model)
        for batch in DataLoader(data, batch_sampler=sampler):
            learn(ddp, batch, sampler.loss_weight)
            end_step(state.step + 1)
            state.commit()

    train(state)


train_in_place() if os.environ["CONTENDER"] == "Library" else train_plainly()
