"""The Lightning script's model, trained with the library. Its arguments are those of the frameworks' scripts."""

import os
import sys

import torch
from notes import DEVICE, FOLDER
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import elasticjob

SAMPLES, WIDTH = int(os.environ.get("SAMPLES", 120)), int(os.environ.get("WIDTH", 8))
settings = dict(word.partition("=")[::2] for word in sys.argv[1:])
torch.manual_seed(0)
inputs = torch.randn(SAMPLES, 3)
data = TensorDataset(inputs, inputs.prod(1, keepdim=True))
layers = nn.Linear(3, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.2), nn.Linear(WIDTH, 1)
model = nn.Sequential(*layers).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
scaler = torch.amp.GradScaler(DEVICE, enabled="fp16" in settings)
state = elasticjob.State(model=model, optimizer=optimizer, scaler=scaler, checkpoint_dir=FOLDER / "out")
sampler = elasticjob.Sampler(state, SAMPLES, global_batch_size=12, max_steps=int(settings["max_steps"]))


@elasticjob.run
def train(state):
    ddp = nn.parallel.DistributedDataParallel(model)
    for x, y in DataLoader(data, batch_sampler=sampler):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16, enabled=scaler.is_enabled()):
            loss = (ddp(x.to(DEVICE)) - y.to(DEVICE)).square().mean()
        scaler.scale(loss * sampler.loss_weight).backward()
        scaler.step(optimizer)
        scaler.update()
        state.commit()


train(state)
