"""Trains a small model in mixed precision, with the library or as a plain DDP script: FOLDER KIND [--stock].

In the folder, it logs its steps as `resizable.py` does. It pauses in each step until the file `finish` exists, and then
rank 0 writes its weights, the GPU memory at the start of each round, and the time of a step.
"""

import os
import sys
import time
from importlib import util
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import elasticjob

STEPS, TIMED_STEPS = 400, 100
folder, kind, is_stock = Path(sys.argv[1]), sys.argv[2], "--stock" in sys.argv
device = os.environ.get("TEST_DEVICE", "cuda")
os.environ["NCCL_HOSTID"] = str(os.getpid())  # or NCCL would not let ranks share a GPU
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(device)
if "compiled" in kind:
    model.compile(backend="inductor" if util.find_spec("triton") else "aot_eager")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scaler = torch.amp.GradScaler(device, growth_interval=10, enabled=kind == "float16")  # so that some steps overflow
memory, durations = [], []


def train(first_step, commit):
    memory.append(torch.cuda.memory_allocated())
    ddp = DistributedDataParallel(model)
    for step in range(first_step, STEPS):
        started = time.monotonic()
        x = torch.randn(32, 64, generator=torch.Generator().manual_seed(2 * step + dist.get_rank())).to(device)
        with torch.autocast(device, torch.float16 if kind == "float16" else torch.bfloat16):
            loss = (ddp(x).float() - x.sin()).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        commit()
        loss.item()
        durations.append(time.monotonic() - started)
        if not (folder / "finish").exists():
            with (folder / "steps" / os.environ["ELASTICJOB_POD_NAME"]).open("a") as log:
                print(time.time(), os.environ["MASTER_PORT"], file=log)
            time.sleep(0.1)


if is_stock:
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(0, lambda: None)
else:
    state = elasticjob.State(model=model, optimizer=optimizer, scaler=scaler)
    elasticjob.run(lambda state: train(state.step, state.commit))(state)
if dist.get_rank() == 0:
    weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
    result = {"weights": weights, "scale": scaler.get_scale(), "memory": memory}
    torch.save(result | {"seconds": median(durations[-TIMED_STEPS:])}, folder / ("stock.pt" if is_stock else "ours.pt"))
dist.barrier()
dist.destroy_process_group()
