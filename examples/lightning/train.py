"""A plain Lightning script for three nodes: a small network learns a product.

Nothing here is elastic. As an ElasticJob, it is the same run on any number of nodes.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for checkpoints, on storage that all nodes share")
parser.add_argument("--steps", type=int, default=240)
parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step, to have time to watch")
options = parser.parse_args()


class Product(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        (points,) = batch
        return nn.functional.mse_loss(self.layers(points), points.prod(1, keepdim=True))

    def on_train_batch_end(self, *_: Any) -> None:
        print(f"step {self.global_step}", flush=True)
        time.sleep(options.pause)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)


seed_everything(0)
model = Product()
trainer = Trainer(
    num_nodes=3,
    max_steps=options.steps,
    callbacks=[ModelCheckpoint(options.folder, every_n_train_steps=20)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(TensorDataset(torch.randn(1000, 3)), batch_size=8, shuffle=True))
if trainer.is_global_zero:
    torch.save({"step": trainer.global_step, "model": model.state_dict()}, options.folder / "final.pt")
