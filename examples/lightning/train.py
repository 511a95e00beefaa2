"""Lightning on a changing number of nodes, with a small network that learns a product.

Lightning refuses to start unless devices x num_nodes is the world size, so both come from the round. It also starts
a broken-off epoch's data again, so here the batches follow from the step.
"""

import argparse
import itertools
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor, nn

GLOBAL_BATCH = 24


class Product(LightningModule):
    def __init__(self, pause: float) -> None:
        super().__init__()
        self.pause = pause
        self.layers = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))

    def train_dataloader(self) -> "Batches":
        return Batches(self.trainer)

    def training_step(self, points: Tensor) -> Tensor:
        errors: Tensor = self.layers(points) - points.prod(1, keepdim=True)
        # DDP averages over ranks. This makes it the mean over the batch, even with unequal shares.
        return errors.square().sum() * int(self.trainer.world_size) / GLOBAL_BATCH

    def on_train_batch_end(self, *_: Any) -> None:
        print(f"step {self.global_step} ranks {self.trainer.world_size}", flush=True)
        time.sleep(self.pause)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)


class Batches:
    """This rank's share of each global batch, from the step at which training resumes."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def __iter__(self) -> Iterator[Tensor]:
        for step in itertools.count(self.trainer.global_step):  # counted here, because Lightning fetches ahead
            batch = torch.randn(GLOBAL_BATCH, 3, generator=torch.Generator().manual_seed(step))
            yield batch[self.trainer.global_rank :: self.trainer.world_size]


class SaveOften(Checkpoint):
    """By interval, and on SIGTERM. Lightning writes the file atomically."""

    def __init__(self, path: Path) -> None:
        self.path, self.signalled = path, False

    def on_train_start(self, *_: Any) -> None:
        # In place of Lightning's handler, which would end the script without saving.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # The signal may reach the ranks in different steps, and they must all stop after the same one.
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(self.signalled, all=False)
        if trainer.should_stop or trainer.global_step % 20 == 0:
            trainer.save_checkpoint(self.path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for checkpoints, on storage that all nodes share")
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step, to have time to watch")
    options = parser.parse_args()

    torch.manual_seed(0)
    model, checkpoint = Product(options.pause), options.folder / "latest.ckpt"
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = Trainer(
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        strategy="ddp",
        max_steps=options.steps,
        callbacks=[SaveOften(checkpoint)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, ckpt_path=checkpoint if checkpoint.exists() else None)
    if trainer.is_global_zero and not trainer.should_stop:
        torch.save({"step": trainer.global_step, "model": model.state_dict()}, options.folder / "final.pt")


if __name__ == "__main__":
    main()
