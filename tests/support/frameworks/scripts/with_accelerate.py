"""An accelerate loop under the library, with its Accelerator made inside the function."""

import os

import torch
from accelerate import Accelerator
from notes import DEVICE, note
from torch.utils.data import DataLoader, TensorDataset

import elasticjob

torch.manual_seed(0)
x = torch.randn(103, 4)
rows = TensorDataset(x, x.sum(1, keepdim=True))
model = torch.nn.Linear(4, 1).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 40)
state = elasticjob.State(model=model, optimizer=optimizer, scheduler=scheduler)
sampler = elasticjob.Sampler(state, len(rows), global_batch_size=12, max_steps=40, drop_last=True)


@elasticjob.run
def train(state):
    accelerator = Accelerator(cpu=DEVICE == "cpu")
    net, steps, schedule, loader = accelerator.prepare(
        model, optimizer, scheduler, DataLoader(rows, batch_sampler=sampler)
    )
    place = accelerator.process_index, accelerator.num_processes, accelerator.is_main_process
    note("entered", state.step, *place, os.environ.get("ACCELERATE_MIXED_PRECISION"))
    for inputs, targets in loader:
        steps.zero_grad()
        accelerator.backward((net(inputs) - targets).square().mean() * sampler.loss_weight)
        steps.step()
        schedule.step()
        state.commit()


train(state)
