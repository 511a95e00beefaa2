"""The model and the data of both scripts, and the log from which `benchmarks.spot.steps` counts."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from benchmarks.spot.workload import PASS_SECONDS, SAMPLES

FOLDER = Path(sys.argv[1])


class Numbers(Dataset[dict[str, Tensor]]):
    """Each sample is its own index."""

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"samples": torch.tensor(index)}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(1, 32)

    def forward(self, samples: Tensor) -> dict[str, Tensor]:
        time.sleep(PASS_SECONDS)
        return {"loss": self.layer(samples[:, None] / SAMPLES).square().mean()}


def log(*words: object) -> None:
    """Appends a line in one write, so that all processes can share the file."""
    with (FOLDER / "steps").open("a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def log_samples(round_name: object, step: int, samples: list[int]) -> None:
    log("samples", round_name, step, *samples)


def log_step(round_name: object, step: int) -> None:
    log("step", round_name, step, os.getpid(), time.monotonic())
