"""A worker's script, which runs the Python in its first argument. The rest of this file is for that code to use."""

import os
import signal  # noqa: F401
import sys
import time
from pathlib import Path

import torch
from torch import nn

model = optimizer = None


def build(seed=0, kind=torch.optim.Adam, width=8):
    """A new model and its optimizer. With no seed, its weights differ in each process."""
    global model, optimizer
    if seed is not None:
        torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = kind(model.parameters(), lr=0.01)


def train(steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(4, 3)) - 1).square().mean().backward()
        optimizer.step()


def state():
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def save(path="last.pt"):
    torch.save(state(), path)


def load(path="last.pt", with_optimizer=True):
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    if with_optimizer:
        optimizer.load_state_dict(saved["optimizer"])


def stand_still():
    """Waits to be signalled."""
    Path("waiting").touch()
    time.sleep(600)


class Fatal:
    """Ends the process in the midst of the save that holds it."""

    def __reduce__(self):
        os._exit(1)


exec(sys.argv[1])
os._exit(0)  # unloading torch would take longer than the rest
