"""Trains each case with the stock framework, and again as a held job that is killed several times.

It takes a folder, a framework and the cases. Each start is a fork, so that the framework is imported only once.
"""

import gc
import importlib
import json
import multiprocessing
import os
import random
import sys
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset

FOLDER, FRAMEWORK, *CASES = sys.argv[1:]
STEPS, KILLED_AFTER = 16, (3, 6, 8, 14)  # an epoch has six steps


class Rows(Dataset):
    def __init__(self, features):
        self.features, self.pool = features, numpy.arange(24)
        self.shard_number, self.shard, self.offsets, self.used = None, None, [], 0
        self.split, self.reads = list(range(24)), multiprocessing.Value("i") if "shared" in features else None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        index = self.split[index % 24] + index // 24 * 24
        if "sharded" in self.features:
            if self.shard_number != index // 24:
                self.shard_number, self.shard = index // 24, list(range(24))
            index = self.shard[index % 24]
        if "buffered" in self.features:
            if self.used == len(self.offsets):
                self.offsets, self.used = random.sample(range(24), 7), 0
            index, self.used = index + self.offsets[self.used], self.used + 1
        tokens = torch.tensor([self.pool[index % len(self.pool)], random.randrange(24), *range(5, 11)]) + 3
        return {"input_ids": tokens[None] if "unbatched" in self.features else tokens}

    def begin_epoch(self):
        self.pool = numpy.random.permutation(24)[: len(self.pool) - 3]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (self.rows[index + self.epoch] for index in range(len(self.rows)))


class Shuffling(IterableDataset):
    """It draws from dropout's RNG as it goes, and skips the rows that a number from the training names."""

    def __init__(self, rows):
        self.rows, self.order, self.skipped = rows, list(range(24)), 0

    def __iter__(self):
        random.shuffle(self.order)
        left = list(self.order)
        while left:
            self.order[0], self.order[1] = self.order[1], self.order[0]
            yield self.rows[left.pop((self.skipped + torch.randint(24, ())) % len(left))]


class Drawing(Sampler):
    def __len__(self):
        return 24

    def __iter__(self):
        left = list(range(24))
        return (left.pop(torch.randint(len(left), ())) for _ in range(24))


class Collator:
    count = 0

    def __call__(self, rows):
        self.count += 1
        tokens = torch.stack([row["input_ids"] for row in rows])
        tokens[:, 2], tokens[:, 3] = self.count % 24, torch.randint(24, ())
        return {"input_ids": tokens}


class Model(nn.Module):
    def __init__(self, features, on_batch):
        super().__init__()
        self.layers, self.on_batch = nn.Sequential(nn.Embedding(30, 4), nn.Dropout(0.3)), on_batch
        self.scales = None
        if "unstorable" in features:
            self.scales = iter(DataLoader(range(1, 99), batch_size=None))

    def forward(self, input_ids, labels=None, attention_mask=None):
        loss = self.layers(input_ids).square().mean() * (next(self.scales) if self.scales else 1)
        if self.training:
            self.on_batch([input_ids.tolist(), loss.item()])
        return {"loss": loss}


def masking_collator():
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(30)}, unk_token="0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1", mask_token="2")
    return DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4, seed=3)


def workers_of(features):
    is_persistent = "persistent" in features
    return {"num_workers": 2 if is_persistent else int("workers" in features), "persistent_workers": is_persistent}


def with_transformers(folder, features, rows, data, on_batch):
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    class Curriculum(TrainerCallback):
        def on_epoch_begin(self, *_, **__):
            rows.begin_epoch()

        def on_step_end(self, args, state, *_, **__):
            data.skipped = state.global_step

    options = {"max_steps": STEPS, "save_steps": 1, "per_device_train_batch_size": 4, "report_to": []}
    options |= {f"dataloader_{name}": value for name, value in workers_of(features).items()}
    options |= {"eval_strategy": "epoch"} if "evaluating" in features else {}
    model = Model(features, lambda details: on_batch(trainer.state.global_step, details))
    collator = masking_collator() if "masking" in features else Collator()
    arguments = TrainingArguments(folder, use_cpu=True, **options)
    trainer = Trainer(model, arguments, collator, data, Rows(features), callbacks=[Curriculum()])
    if "unbatched" in features:
        trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(DataLoader(data, batch_size=None))
    if "drawing" in features:
        trainer._get_train_sampler = lambda _: Drawing()
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))


def with_lightning(folder, features, rows, data, on_batch):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(features, lambda details: on_batch(trainer.global_step, details))
            self.reloads, self.generator = 0, random.Random(1)

        def on_train_epoch_start(self):
            rows.begin_epoch()

        def training_step(self, batch):
            data.skipped = trainer.global_step
            tokens = torch.cat([part["input_ids"] for part in batch]) if "cycled" in features else batch["input_ids"]
            return self.model(tokens)["loss"]

        def train_dataloader(self):
            if "resampled" in features:
                self.reloads += 1
                picked = [*random.sample(range(24), 8), *self.generator.sample(range(24), 8)]
                self.part = Subset(rows, [*picked, *[self.reloads] * 4, *[trainer.global_step] * 4])
                return loader(self.part)
            if "mined" in features:
                return loader(Subset(rows, self.model.layers[0](torch.arange(24)).norm(dim=1).argsort().tolist()))
            return [loader(data), loader(Rows(features), 12)] if "cycled" in features else loader(data)

        def validation_step(self, batch):
            self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    class Saving(Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["split"] = rows.split

        def on_load_checkpoint(self, checkpoint):
            rows.split = checkpoint["split"] if "restoring" in features else rows.split

    class Levelled(Module):
        size = 4

        def on_train_batch_end(self, *_):
            self.size = 2  # which the first loader must not get when the job resumes

        def on_save_checkpoint(self, checkpoint):
            checkpoint["size"] = self.size

        def on_load_checkpoint(self, checkpoint):
            self.size = checkpoint["size"]

        def train_dataloader(self):
            return loader(data, self.size)

    class Shards(lightning.LightningDataModule):
        shard = 0

        def state_dict(self):
            return {"shard": self.shard}

        def load_state_dict(self, state):
            self.shard = state["shard"]

        def train_dataloader(self):
            self.shard += 1
            return loader(Subset(rows, [index * self.shard % 24 for index in range(24)]))

    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=1)
    limit = {"limit_train_batches": 5} if "limited" in features else {}
    limit["reload_dataloaders_every_n_epochs"] = int("reloaded" in features)
    callbacks = [saving]
    if "tuned" in features:
        callbacks.append(lightning.pytorch.callbacks.LearningRateFinder(num_training_steps=2, update_attr=False))
    trainer = lightning.Trainer(accelerator="cpu", max_steps=STEPS, callbacks=callbacks, logger=False, **limit)

    def loader(data, size=4):
        return DataLoader(data, size, shuffle=isinstance(data, Rows), collate_fn=Collator(), **workers_of(features))

    data_module = Shards() if "counted" in features else None
    validation = loader(Rows(features), 12) if "evaluating" in features else None
    module = Saving() if "saving" in features else Levelled() if "levelled" in features else Module()
    trainer.fit(module, val_dataloaders=validation, datamodule=data_module, ckpt_path=next(folder.glob("*.ckpt"), None))


def start(folder, features, is_held, killed_after):
    def on_batch(step, details):
        if step == killed_after:
            os.killpg(0, 9)
        with (folder / "batches").open("a") as file:
            print(json.dumps([step, details]), file=file)

    os.setpgid(0, 0)  # so that its workers die with it
    if is_held:
        held.adapt(framework)
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    rows = Rows(features)
    if "resplit" in features and (folder / "batches").exists():
        rows.split.reverse()
    data = Stream(rows) if "stream" in features else Shuffling(rows) if "shuffling" in features else rows
    train(folder, features, rows, data, on_batch)


module, adapter, train = {
    "transformers": ("transformers.trainer", "trainer", with_transformers),
    "lightning": ("lightning.pytorch.trainer.trainer", "lightning", with_lightning),
}[FRAMEWORK]
importlib.import_module("torch._dynamo")  # which each optimizer would import
gc.disable()  # or each fork would copy all that has been imported
framework = importlib.import_module(module)
held = importlib.import_module(f"elasticjob.training.frameworks.{adapter}.held")


def fork_each_start():
    """Returns in each child, so that no loop is on a script's stack."""
    for case in CASES:
        for name, starts in {"stock": [None], "held": [*KILLED_AFTER, None]}.items():
            (folder := Path(FOLDER, case, name)).mkdir(parents=True)
            for killed_after in starts:
                if not (child := os.fork()):
                    return folder, case.split(), name == "held", killed_after
                os.waitpid(child, 0)
    return sys.exit()


start(*fork_each_start())
os.killpg(0, 9)
