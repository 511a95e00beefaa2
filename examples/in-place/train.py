"""A small network learns to tell three spirals apart, and is never restarted as nodes come and go."""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import elasticjob

CLASSES, SAMPLES = 3, 9600

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint-dir", help="a folder on storage that all nodes share")
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--lr", type=float, default=2e-3)
parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step, to have time to watch")
options = parser.parse_args()

torch.manual_seed(0)
labels, radius = torch.randint(CLASSES, (SAMPLES,)), torch.rand(SAMPLES)
angle = 2 * torch.pi * labels / CLASSES + 9 * radius + 0.2 * torch.randn(SAMPLES)
dataset = TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels)

model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES))
optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)
state = elasticjob.State(model=model, optimizer=optimizer, checkpoint_dir=options.checkpoint_dir)
sampler = elasticjob.Sampler(state, len(dataset), global_batch_size=240, epochs=options.epochs)


@elasticjob.run
def train(state: elasticjob.State) -> None:
    ddp = DistributedDataParallel(model)
    for points, classes in DataLoader(dataset, batch_sampler=sampler):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(ddp(points), classes) * sampler.loss_weight
        loss.backward()
        optimizer.step()
        state.commit()

        time.sleep(options.pause)
        if state.step % 20 == 0:
            total, ranks = loss.detach(), dist.get_world_size()
            dist.all_reduce(total)  # after the commit, so that a node lost here leaves nobody dirty
            print(f"step {state.step} loss {total.item() / ranks:.3f} ranks {ranks}", flush=True)


train(state)
