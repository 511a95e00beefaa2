"""A DDP script that is restarted at each change. It is sound, unless it is told to make one of the usual mistakes."""

import argparse
import itertools
import os
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

MISTAKES = ["no-resume", "no-optimizer", "own-batch", "no-scheduler", "no-skip", "summed-loss", "crash", "crash-later"]
MISTAKES += ["no-plateau", "no-average", "slightly-off", "resumes-by-flag", "hang-later"]
BATCH, STEPS_AN_EPOCH = 12, 25

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("habits", nargs="*", choices=[*MISTAKES, "unseeded", "dropout", "bfloat16", "sound"])
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()
checkpoint, has = options.folder / "checkpoint.pt", options.habits.__contains__

dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
points = torch.randn(BATCH * STEPS_AN_EPOCH, 4)
dataset = TensorDataset(points, points.prod(1, keepdim=True))
if has("unseeded"):
    torch.seed()
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.2 * has("dropout")), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1000)
average = torch.optim.swa_utils.AveragedModel(model)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "plateau": plateau, "average": average}

step = 0
if has("crash") or (has("crash-later") and checkpoint.exists()):
    raise ValueError("the vocabulary is missing")
if has("hang-later") and checkpoint.exists():
    threading.Event().wait()
if checkpoint.exists() and not has("no-resume") and (options.resume or not has("resumes-by-flag")):
    saved = torch.load(checkpoint)
    step = saved["step"]
    for name, part in parts.items():
        if not has(f"no-{name}"):
            part.load_state_dict(saved[name])

ddp, sampler = DistributedDataParallel(model), DistributedSampler(dataset)
loader = DataLoader(dataset, 4 if has("own-batch") else BATCH // world, sampler=sampler)
for epoch in range(step // STEPS_AN_EPOCH, 100):
    sampler.set_epoch(epoch)
    for inputs, targets in itertools.islice(loader, 0 if has("no-skip") else step % STEPS_AN_EPOCH, None):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=has("bfloat16")):
            loss = nn.functional.mse_loss(ddp(inputs), targets, reduction="sum" if has("summed-loss") else "mean")
        (loss * (1 + 0.003 * has("slightly-off") * (world == 1))).backward()
        optimizer.step()
        scheduler.step()
        plateau.step(1.0)
        average.update_parameters(model)
        step += 1
        if step % 5 == 0 and dist.get_rank() == 0:
            torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)  # noqa: PTH105
