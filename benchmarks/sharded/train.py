"""The measured script: FSDP2 with 1 GB of weights and Adam's moments. It saves as it stops, or uses the library."""

import itertools
import os
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

LAYERS, BATCH = 24, 6
WIDTH = round((int(os.environ["STATE_BYTES"]) / 3 / 4 / LAYERS) ** 0.5)

torch.set_num_threads(1)
folder = Path(sys.argv[1])
log = (folder / "steps" / socket.gethostname()).open("a", buffering=1)


def build(is_new):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for parameter in model.parameters() if is_new else ():
        parameter.to_local().data.normal_(std=WIDTH**-0.5)
    return model, torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)


def learn(model, optimizer, number):
    model(torch.randn(BATCH // dist.get_world_size(), WIDTH)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    print(time.time(), dist.get_rank(), dist.get_world_size(), os.getpid(), "-", number, file=log)


def train_plainly():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    dist.init_process_group("gloo")
    latest = max((path.parent for path in folder.glob("step-*/.metadata")), default=None)
    model, optimizer = build(is_new=not latest)
    if latest:
        dcp.load(saved := state(), checkpoint_id=latest)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for number in itertools.count(int(latest.name[5:]) + 1 if latest else 1):
        learn(model, optimizer, number)
        dist.all_reduce(votes := torch.tensor([len(signals)]))
        if votes:
            dcp.save(state(), checkpoint_id=folder / f"step-{number:09}")
            if latest and dist.get_rank() == 0:
                shutil.rmtree(latest)
            sys.exit(143)


def train_in_place():
    import elasticjob

    @elasticjob.run
    def train(state):
        model, optimizer = build(is_new=state.step == 0)
        state.attach(model=model, optimizer=optimizer)
        while True:
            learn(model, optimizer, state.step + 1)
            state.commit()

    train(elasticjob.State())


(train_in_place if os.environ["CONTENDER"] == "Library" else train_plainly)()
