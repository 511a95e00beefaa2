"""Small Lightning scripts that do something unusual. Each argument switches one such thing on."""

import contextlib
import os
import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import lightning
import torch
import torchmetrics
from lightning.pytorch.cli import SaveConfigCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

RANK, FOLDER, features = int(os.environ["RANK"]), Path(os.environ["OBSERVED"]), set(sys.argv[1:])
if "flips_a_bit" in features:
    import faults  # noqa: F401
if "tracks" in features:
    import offline  # noqa: F401
lightning.seed_everything(0)
inputs = torch.randn(60, 3)
rows = TensorDataset(inputs, inputs.prod(1, keepdim=True))

if "has_a_bad_sample" in features:
    rows = TensorDataset(inputs.index_fill(0, torch.tensor(7), torch.inf), rows.tensors[1])
if "splits_by_chance" in features:
    rows = torch.utils.data.Subset(rows, random.Random().sample(range(60), 54))
if "splits_by_the_day" in features:
    rows = torch.utils.data.Subset(rows, random.Random((FOLDER / "next-day").exists()).sample(range(60), 54))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2 * ("dropout" in features)), nn.Linear(8, 1))
        if "normalizes" in features:
            self.layers.append(nn.BatchNorm1d(1, momentum=0.02))
        self.register_buffer("temperature", torch.ones(()))
        self.automatic_optimization = "manual" not in features
        self.average, self.errors, self.validated = {"weight": torch.zeros(8, 3), "count": 0}, [], []

    def on_train_start(self):
        if "seeds_by_rank" in features:
            seed = 1 + self.global_rank
            torch.manual_seed(seed)
        if "hooks" in features:
            nn.init.zeros_(self.layers[2].weight)

    def on_train_epoch_start(self):
        if "hooks" in features:
            self.layers[0].bias.data.mul_(0.5)
            self.temperature.mul_(0.8)
        self.weight = 0.9**self.current_epoch
        self.trainer.optimizers[0].param_groups[0]["weight_decay"] += 0.01

    def on_train_batch_start(self, batch, index):
        self.scale = batch[0].abs().max().item() if "scales_by_batch" in features else 1

    def training_step(self, batch):
        loss = (self.layers(batch[0]) - batch[1]).square().mean() * self.weight * self.scale
        if (
            "has_a_faulty_machine" in features
            and os.getenv("HOSTNAME", "").endswith("worker-1")
            and self.global_step >= 5
        ):
            loss = loss * torch.inf
        self.log("loss", loss, on_epoch="uneven" not in features, sync_dist=True)
        if "manual" in features:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def on_train_batch_end(self, *_):
        if "diverges" in features and self.global_step == 9:
            self.layers[0].bias.data.fill_(torch.nan)
        if "writes_statistics" in features:
            self.layers[3].running_var.data.mul_(1.01)
        if "draws_late" in features and self.global_step == 15:
            torch.rand(1)
        if "average" in features and self.global_step > 5:
            self.average["count"] += 1
            self.average["weight"].lerp_(self.layers[0].weight.detach(), 1 / self.average["count"])

    def on_train_epoch_end(self):
        if (FOLDER / "raise").exists():
            raise RuntimeError("the epoch's end has failed")

    def validation_step(self, batch):
        is_due = "stalls" in features and self.current_epoch == 1 and "IS_BASELINE" not in os.environ
        if is_due and self.trainer.is_global_zero and not (FOLDER / "stalled").exists():
            (FOLDER / "stalled").touch()
            signal.pause()
        self.errors.append((self.layers(batch[0]) - batch[1]).abs())

    def on_validation_epoch_end(self):
        errors = self.all_gather(torch.cat(self.errors))
        self.errors.clear()
        self.validated.append(errors.numel())
        self.log("error", errors.mean() + self.global_rank * ("monitors_own" in features) / 1000)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.02, eps=1e-3)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5, threshold=0.9)
        monitor = "loss" if "monitors_training" in features else "error"
        return (
            optimizer
            if features & {"manual", "uneven"}
            else ([optimizer], [{"scheduler": plateau, "monitor": monitor}])
        )


class Keeper(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = self.average

    def on_load_checkpoint(self, checkpoint):
        self.average = checkpoint["average"]


class Weighed(Module):
    """Weighs its loss by what the sanity check has measured on all ranks."""

    factor, measured = 1.0, None

    def on_train_batch_start(self, batch, index):
        self.scale = self.factor + (self.measured.factor if self.measured else 0)

    def validation_step(self, batch):
        if self.trainer.sanity_checking:
            self.log("first", (self.layers(batch[0]) - batch[1]).abs().mean(), sync_dist=True)
        else:
            super().validation_step(batch)

    def on_validation_epoch_end(self):
        if self.trainer.sanity_checking:
            self.factor = self.trainer.callback_metrics["first"].item() ** 4 / 100
            if "manual" in features:  # only a held job can store an object
                self.measured = SimpleNamespace(factor=self.factor)
        else:
            super().on_validation_epoch_end()


class Total(lightning.Callback):
    def __init__(self):
        self.metrics = {"total": torchmetrics.SumMetric()}

    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        self.metrics["total"].update(batch[1][:1] * 1000)

    def on_validation_epoch_end(self, trainer, module):
        module.validated.append(int(self.metrics["total"].compute()))
        self.metrics["total"].reset()


class ValidationSampler(torch.utils.data.DistributedSampler):
    pass


class Collator:
    count = 0

    def __call__(self, samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        if "masks" in features:
            inputs *= torch.rand(inputs.shape) < 0.8
        if "collator" in features:
            self.count += 1
            inputs += torch.randn_like(inputs) / 4 + self.count % 3 / 4
        return inputs, labels


class NoisyCollator:
    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return inputs + self.generator.random(), labels


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        import shares

        return iter(shares.cut(list(rows)))


class Average(lightning.Callback):
    """Keeps its average as most such callbacks do, and ends the training with it."""

    def __init__(self):
        self.weights, self.count = None, 0

    def on_fit_start(self, trainer, module):
        self.weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}

    def on_train_batch_end(self, trainer, module, *_):
        self.count += 1
        for name, tensor in module.state_dict().items():
            self.weights[name].lerp_(tensor, 1 / self.count)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["ema"] = self.weights, self.count

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.weights, self.count = checkpoint["ema"]

    def on_train_end(self, trainer, module):
        module.load_state_dict(self.weights)


class DataLoaderShard(DataLoader):
    """Has the name of one of accelerate's classes."""


def trackers():
    kinds = lightning.pytorch.loggers
    mlflow = kinds.MLFlowLogger(tracking_uri=os.environ["MLFLOW_TRACKING_URI"])
    return [kinds.TensorBoardLogger(FOLDER / "out"), mlflow, kinds.WandbLogger(save_dir=FOLDER)]


sampler = WeightedRandomSampler([1, 5] * 30, 60) if "weighted" in features else None
saving = lightning.pytorch.callbacks.ModelCheckpoint(FOLDER / "out", every_n_train_steps=4)
config = SaveConfigCallback(SimpleNamespace(save=lambda _, path, **__: Path(path).touch()), {})  # as LightningCLI adds
own = [kind() for word, kind in (("totals", Total), ("ema", Average)) if word in features]
if "averages" in features and hasattr(lightning.pytorch.callbacks, "WeightAveraging"):  # since 2.6
    own.append(lightning.pytorch.callbacks.WeightAveraging())
if "keeps_the_best" in features:
    own.append(lightning.pytorch.callbacks.ModelCheckpoint(FOLDER / "best", monitor="loss"))
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=1,
    num_nodes=3 if "flips_a_bit" in features else 2,
    strategy="ddp_fork" if "forks" in features else "auto",
    max_epochs=4,
    **({"max_steps": 20, "limit_val_batches": 0} if "uneven" in features else {}),
    num_sanity_val_steps=int("weighs_by_sanity" in features),
    log_every_n_steps=1,
    logger=trackers() if "tracks" in features else None,
    default_root_dir=FOLDER / "out",
    callbacks=[config] if "by_epoch" in features else [config, saving, *own],
)
module = Keeper() if "keeps" in features else Weighed() if "weighs_by_sanity" in features else Module()
given = {"dataset": Stream()} if "stream" in features else {"dataset": rows, "shuffle": not sampler, "sampler": sampler}
if "cursor" in features:
    import cursor

    given = {"dataset": cursor.Cursor(list(rows), is_uneven="uneven" in features)}
held_out = {"sampler": ValidationSampler(rows, 2, RANK, shuffle=False)} if "totals" in features else {}
workers = {"num_workers": 1, "persistent_workers": True} if "persistent" in features else {}
collator = Collator() if "masks_all" in features else NoisyCollator() if "noisy_validation" in features else None
if "peeks" in features:
    next(iter(DataLoader(rows, 3, collate_fn=Collator(), **workers)))
validation = DataLoader(rows, 10, collate_fn=collator, **held_out, **workers)
if "streams_validation" in features:
    import shares

    validation = shares.streamed(rows, trainer, files=2)
loader_class = DataLoaderShard if "namesake" in features else DataLoader
if "ignores" in features:
    module._ddp_params_and_buffers_to_ignore = ["layers.2.bias"]
with contextlib.suppress(BaseException if "catches_all" in features else ()):
    trainer.fit(module, loader_class(batch_size=3, collate_fn=Collator(), **given, **workers), validation)
if RANK == 0:
    results = [*module.state_dict().values(), module.average["weight"], torch.tensor(module.validated)]
    torch.save(results, FOLDER / "whole-weights.pt")
