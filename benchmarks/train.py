"""The measured script: an ordinary small DDP model with Adam. It logs its steps as the tests' probe does."""

import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

PAUSE = float(os.environ.get("PAUSE", 0))
TURN, TURNS = map(int, os.environ.get("TURN", "0/1").split("/"))
WIDTH = int(os.environ.get("WIDTH", 32))

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
optimizer = torch.optim.Adam(model.parameters())
data = torch.randn(4096, WIDTH)
log = Path(sys.argv[1], "steps", socket.gethostname()).open("a", buffering=1)  # noqa: SIM115

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
ddp = DistributedDataParallel(model)
while True:
    batch = data[torch.randint(len(data), (240 // world,)).tolist()]
    optimizer.zero_grad()
    ddp(batch).square().mean().backward()
    optimizer.step()
    print(time.time(), rank, world, os.getpid(), "-", file=log)
    time.sleep(PAUSE)
    while int(time.time() * 4) % TURNS != TURN:
        time.sleep(0.01)
