"""A plain Lightning script, as for a fixed cluster. It knows nothing of elasticjob, and only takes notes.

Its arguments are words that switch features on, and NAME=VALUE for the Trainer.
"""

import contextlib
import json
import os
import sys
from importlib import import_module

import numpy as np
import torch
import torchmetrics
from notes import DEVICE, FOLDER, note, save_shards
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

SAMPLES = int(os.environ.get("SAMPLES", 105))  # the last batch is short at any size
WIDTH = int(os.environ.get("WIDTH", 8))
features = {word for word in sys.argv[1:] if "=" not in word}
settings = {name: json.loads(value) for name, _, value in (w.partition("=") for w in sys.argv[1:] if "=" in w)}
pl = import_module("pytorch_lightning" if "pytorch_lightning" in features else "lightning.pytorch")
torch.set_num_threads(1)
pl.seed_everything(7)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        number, x, y = super().__getitem__(index)
        return number, x + 0.1 * torch.randn(3) + 0.1 * np.random.rand(), y


class Data(pl.LightningDataModule):
    def prepare_data(self):
        (FOLDER / "prepared").touch()

    def setup(self, stage):
        assert (FOLDER / "prepared").exists()
        x = torch.arange(3.0 * SAMPLES).cos().view(SAMPLES, 3)
        self.rows = (Noisy if "noisy" in features else TensorDataset)(torch.arange(SAMPLES), x, x.prod(1, keepdim=True))
        few = torch.utils.data.Subset(self.rows, range(19 if "scores" in features else 24))
        self.held_out = DataLoader(few, 2, sampler=DistributedSampler(few) if "workers" in features else None)

    def train_dataloader(self):
        order = {"sampler": WeightedRandomSampler([1] * SAMPLES, SAMPLES)} if "weighted" in features else {}
        workers = {"num_workers": 1, "persistent_workers": True} if "workers" in features else {}
        workers |= {"num_workers": 2} if "two_workers" in features else {}
        if features & {"stream", "streamed"}:
            import shares

            if "streamed" in features:
                return shares.streamed(self.rows, self.trainer)
            return DataLoader(shares.Stream(self.rows), 3, **workers)
        return DataLoader(self.rows, batch_size=3, **(order or {"shuffle": True}), **workers)

    def val_dataloader(self):
        return self.held_out

    test_dataloader = val_dataloader


class Normalizer(nn.Module):
    """Divides by the rank's own latest losses, and by a running mean in a buffer, which DDP broadcasts."""

    def __init__(self):
        super().__init__()
        self.register_buffer("usual", torch.ones(2))
        self.latest = [1.0]

    def forward(self, loss):
        if self.training:
            self.usual.lerp_(loss.detach().expand(2), 0.3)
            self.latest = [*self.latest[-2:], loss.item()]
        return loss / (self.usual.sum() + sum(self.latest))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, WIDTH),
            nn.BatchNorm1d(WIDTH, track_running_stats=False),
            nn.Linear(WIDTH, WIDTH),
            nn.Sequential(nn.Tanh(), nn.Dropout(0.2 * ("dropout" in features))),
            nn.Linear(WIDTH, 1),
        )
        self.weight, self.normalizer = 1.0, Normalizer() if "normalizes" in features else nn.Identity()
        if "scores" in features:
            self.error, self.least = torchmetrics.MeanAbsoluteError(), torchmetrics.MinMetric()
        self.automatic_optimization = "manual" not in features

    def on_train_epoch_start(self):
        self.losses = []
        if features & {"stream", "streamed"}:
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)
        self.weight *= 0.9
        if "seeds_by_rank" in features:
            torch.manual_seed(self.current_epoch * self.trainer.world_size + self.global_rank)
        self.trainer.optimizers[0].param_groups[0]["weight_decay"] += 0.01

    def training_step(self, batch, index):
        note("batch", self.global_step + 1, batch[0].tolist())
        self.weight *= 0.999
        loss = self.normalizer((self.layers(batch[1]) - batch[2]).square().mean()) * self.weight
        self.losses.append(loss.detach())
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        self.log("step_loss", loss, sync_dist="gathers" in features)
        return loss

    def on_train_batch_start(self, batch, index):
        self.weight *= 0.999

    def on_train_epoch_end(self):
        self.weight *= 1.01
        self.log("mean", torch.stack(self.losses).mean(), sync_dist=True)

    def validation_step(self, batch, index):
        note("evaluating", self.global_step)
        loss = (self.layers[0](batch[1]).sum(1, keepdim=True) - batch[2]).square().mean()
        self.log("eval_loss", self.normalizer(loss), sync_dist=True)
        if "scores" in features:
            guesses = self.layers[0](batch[1]).sum(1, keepdim=True)
            self.error(guesses, batch[2])
            self.log("error", self.error)
            self.log("own_loss", (100 * guesses).sin().mean())
            self.guesses.append(guesses)

    def on_validation_epoch_start(self):
        self.guesses = []

    def on_validation_epoch_end(self):
        if "scores" in features and not self.trainer.sanity_checking:
            rows = self.all_gather(torch.cat(self.guesses)).flatten()
            self.least((100 * self.error.compute()).sin())
            note("scores", self.global_step, float(self.error.compute()), float(self.least.compute()), *rows.tolist())
        self.guesses.clear()

    def test_step(self, batch, index):
        self.guesses = []
        self.validation_step(batch, index)

    def on_save_checkpoint(self, checkpoint):
        note("saving", self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 1e-3 * self.trainer.world_size, eps=1e-3)
        total = self.trainer.estimated_stepping_batches
        schedulers = torch.optim.lr_scheduler
        if "plateau" in features:
            plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, factor=0.5, threshold=0.9)
            return [optimizer], [{"scheduler": plateau, "monitor": "eval_loss"}]
        by_step = {"scheduler": schedulers.LinearLR(optimizer, 1, 0.1, total), "interval": "step"}
        return [optimizer], [by_step, schedulers.ExponentialLR(optimizer, 0.9)]


class Notes(pl.Callback):
    steps = 0

    def on_train_start(self, trainer, module):
        note("begin", 0)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps += 1
        details = self.steps, trainer.estimated_stepping_batches, optimizer.param_groups[0]["lr"]
        note("step", trainer.global_step + 1, *details)

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            note("eval_loss", trainer.global_step, float(trainer.callback_metrics["eval_loss"]))

    def on_train_epoch_end(self, trainer, module):
        note("epoch", trainer.global_step, "loss" in trainer.callback_metrics)

    def on_train_end(self, trainer, module):
        note("end", trainer.global_step)


class FSDP(pl.strategies.FSDPStrategy):
    """Lightning's own class insists on a GPU."""

    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        # FSDP counts on a move to the CPU being a copy, and reuses or frees the memory afterwards.
        torch.Tensor.cpu = torch.Tensor.clone
        torch.distributed.fsdp._flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
        return super()._setup_model(FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs))


callbacks = [Notes(), pl.callbacks.LearningRateMonitor()]
if "default_checkpoints" not in features:
    kept = -1 if "keeps_all" in features else 1
    callbacks.append(
        pl.callbacks.ModelCheckpoint(FOLDER / "out", every_n_train_steps=6, save_last=True, save_top_k=kept)
    )
if "scores" in features:
    callbacks.append(pl.callbacks.ModelCheckpoint(FOLDER / "best", "{step}", monitor="own_loss", save_top_k=1))
if "stops_early" in features:
    callbacks.append(pl.callbacks.EarlyStopping("eval_loss", min_delta=1e3, patience=8))
if "averages" in features and hasattr(pl.callbacks, "WeightAveraging"):  # since 2.6
    callbacks.append(pl.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9)))
defaults = {
    "accelerator": DEVICE,
    "strategy": "ddp",
    "devices": int(os.environ["LOCAL_WORLD_SIZE"]),
    "num_nodes": int(os.environ["WORLD_SIZE"]) // int(os.environ["LOCAL_WORLD_SIZE"]),
    "max_epochs": 6,
    "accumulate_grad_batches": 2,
    "gradient_clip_val": 0.5,
    "val_check_interval": 0.5,
    "default_root_dir": FOLDER / "out",
    "log_every_n_steps": 1,
}
if kind := settings.pop("fsdp", None):
    strategy = FSDP if DEVICE == "cpu" else pl.strategies.FSDPStrategy
    defaults |= {"strategy": strategy(state_dict_type=kind), "gradient_clip_algorithm": "value"}
trainer, module, data = pl.Trainer(callbacks=callbacks, **defaults | settings), Module(), Data()
if "evaluates_first" in features:
    note("baseline", 0, trainer.validate(module, data, verbose=False)[0]["eval_loss"])
trainer.fit(module, data, ckpt_path=os.environ.get("RESUME_FROM"))
if kind:
    save_shards(trainer.strategy.model)
else:
    note("result", trainer.global_step, trainer.test(module, data, verbose=False)[0]["eval_loss"])
note("after", 0, trainer.is_global_zero)
