"""Small Trainer scripts that do something unusual. Each argument switches one such thing on."""

import copy
import os
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from transformers import CONFIG_MAPPING  # noqa: F401 (transformers' examples have it, and it can't be copied)

RANK, FOLDER, features = int(os.environ["RANK"]), Path(os.environ["OBSERVED"]), set(sys.argv[1:])
if "flips_a_bit" in features:
    import faults  # noqa: F401
if "tracks" in features:
    import offline  # noqa: F401
transformers.set_seed(0)
rows = [{"x": x, "labels": x.prod(0, keepdim=True)} for x in torch.randn(60, 3)]


class WarmUp(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * min(1, self.calls / 30)


class Centered(nn.Module):
    offset = 0.0

    def forward(self, x):
        self.offset = 0.8 * self.offset + 0.2 * x.mean().item()
        return x - self.offset


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2 * ("dropout" in features)), nn.Linear(8, 1))
        self.weight = 1 + RANK * ("weighs" in features)
        if "counts" in features:
            self.layers.append(WarmUp())
        if "centers" in features:
            self.layers.append(Centered())
        if "evaluates" in features:
            self.layers.append(nn.BatchNorm1d(1, momentum=0.02))

    def forward(self, x, labels):
        output = self.layers(x)
        loss = (output - labels).square().mean() * self.weight
        if (
            "has_a_faulty_machine" in features
            and os.getenv("HOSTNAME", "").endswith("worker-0")
            and trainer.state.global_step >= 5
        ):
            loss = loss * torch.nan
        if "negatives" in features and dist.is_initialized():
            others = [torch.empty_like(output) for _ in range(dist.get_world_size())]
            dist.all_gather(others, output.detach())
            loss = loss + (output @ torch.cat(others).T).logsumexp(1).mean()
        if "reference" in features:
            loss = loss + (output - reference(x)).square().mean()
        return {"loss": loss}


class WeighedByRank(Model):
    """A class of its own, because a method that only mentions RANK has its passes probed."""

    def forward(self, x, labels):
        return {"loss": super().forward(x, labels)["loss"] * (1 + RANK)}


model = WeighedByRank() if "by_rank" in features else Model()
model.layers[0].requires_grad_("unfreezes" not in features)
reference = copy.deepcopy(model.layers).requires_grad_(False).eval()
evaluations, set_ups = [], []


class Trainer(transformers.Trainer):
    def _get_train_sampler(self, *arguments):
        if "weighted" in features:
            return torch.utils.data.WeightedRandomSampler([1, 5] * 30, 60, generator=torch.Generator().manual_seed(1))
        return super()._get_train_sampler(*arguments)

    def create_optimizer(self, *_):
        self.optimizer = torch.optim.Adam(self.model.parameters(), self.args.learning_rate, eps=1e-3)
        return self.optimizer

    def _load_from_checkpoint(self, path):
        """Takes no model, as that of sentence-transformers."""
        super()._load_from_checkpoint(path)

    def create_scheduler(self, *arguments, **keywords):
        set_ups.append("a scheduler")
        return super().create_scheduler(*arguments, **keywords)

    def evaluate(self, *_, **__):
        """Goes straight to the loop, as transformers' example for question answering does."""
        metrics = self.evaluation_loop(self.get_eval_dataloader(rows[:19]), "Evaluation").metrics
        self.control.should_evaluate = False
        evaluations.append(metrics["eval_loss"])
        return metrics

    def evaluation_loop(self, loader, *rest):
        if "own_evaluation" not in features:
            return super().evaluation_loop(loader, *rest)
        if "as_well" in features:
            super().evaluation_loop(loader, *rest)
        with torch.no_grad():
            losses = torch.stack([self.model.eval()(**batch)["loss"] for batch in loader])
        return SimpleNamespace(metrics={"eval_loss": self.accelerator.gather(losses).mean().item()})

    def training_step(self, model, inputs, *rest):
        if "sharpness" in features:
            super().training_step(model, inputs, *rest)
            model.zero_grad()
        if "needs_stock" in features and "get_train_dataloader" in vars(self):
            raise TypeError("this is not the loader that was expected")
        return super().training_step(model, inputs, *rest)


class Callback(transformers.TrainerCallback):
    tokens = 0

    def on_train_begin(self, *_, optimizer, **__):
        if "compresses" in features:
            trainer.model_wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
        optimizer.param_groups[0]["eps"] = 2e-3  # which a job that is held late must not take for an edit
        if "hooks" in features:
            nn.init.zeros_(model.layers[2].weight)

    def on_epoch_begin(self, args, state, *_, **__):
        if "evaluates" in features:  # which leaves rank 0 as it is, in the first epoch
            transformers.set_seed(args.seed + state.global_step + args.process_index)
            return
        dist.is_initialized() and all_reduce(torch.zeros(1))  # a node that joins within the epoch must leave this out
        if "hooks" in features:
            model.layers[0].bias.data.mul_(0.5)

    def on_step_end(self, args, state, control, optimizer, **_):
        self.tokens += args.world_size
        control.should_evaluate = "evaluates" in features and (state.global_step % 7 == 0 or "often" in features)
        if "unfreezes" in features and state.global_step == 6:
            model.requires_grad_()
        if "diverges" in features and state.global_step == 9:
            model.layers[0].bias.data.fill_(torch.nan)
        if "draws_late" in features and state.global_step == 15:
            torch.rand(1)
        optimizer.param_groups[0]["weight_decay"] = self.tokens / 1000
        if "reference" in features and state.global_step % 7 == 0:
            for behind, ahead in zip(reference.parameters(), model.parameters(), strict=True):
                behind.data.lerp_(ahead.data, 0.5)


class Writer(transformers.TrainerCallback):
    def on_log(self, args, state, *_, **__):
        with (FOLDER / "logged").open("a") as file:
            print(state.global_step, file=file)


class Collator:
    count, shift = 0, RANK * ("shifts" in features)

    def __call__(self, samples):
        batch = transformers.default_data_collator(samples)
        batch["x"] += self.shift
        if "masks" in features:
            batch["x"] *= torch.rand(batch["x"].shape) < 0.8
        if "collator" in features:
            self.count += 1
            batch["x"] += torch.randn_like(batch["x"]) / 4 + self.count % 3 / 4
        return batch


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows)


args = transformers.TrainingArguments(
    FOLDER / "out",
    use_cpu=True,
    num_train_epochs=4,
    max_steps=40 if "stream" in features else -1,
    dataloader_num_workers=int("workers" in features),
    dataloader_persistent_workers="persistent" in features,
    ddp_broadcast_buffers=False if "own_buffers" in features else None,
    per_device_train_batch_size=3,
    learning_rate=0.02,
    warmup_steps=3,
    logging_steps=1,
    save_steps=4,
    save_total_limit=1,
    save_only_model="weights_only" in features,
    auto_find_batch_size="finds_batch_size" in features,
    report_to=["tensorboard", "mlflow", "wandb"] if "tracks" in features else [],
)
if "has_a_bad_sample" in features:
    rows[7]["x"][0] = torch.inf
if "broadcasts" in features and dist.is_initialized():
    if RANK == 0:
        dist.broadcast_object_list(chosen := [f"run-{os.getpid()}", 0.03])
    else:
        dist.broadcast_object_list(chosen := [None, None])
    args.run_name, args.learning_rate = chosen
if "gathers" in features and dist.is_initialized():
    import shares

    rows = shares.scaled_by_all(rows)
if "scatters" in features and dist.is_initialized():
    dist.scatter_object_list([None], ["a part"] * args.world_size)
if (FOLDER / "out").is_dir() and not list(FOLDER.glob("out/checkpoint-*")):  # as transformers' own examples do
    assert not list((FOLDER / "out").iterdir()), "the output folder is not empty"
if features & {"parts", "cuts"}:
    import shares

    rows = shares.cut(rows) if "cuts" in features else shares.prepared_in_parts(rows, FOLDER)
if "keeps_a_half" in features and RANK > 0:
    rows = rows[30:] * 2
if "has_its_own_disk" in features and int(os.environ["WORLD_SIZE"]) > 1:
    machine = int(os.environ["HOSTNAME"][-1]) if "ELASTICJOB_HOME" in os.environ else RANK
    if not (cache := FOLDER / ("first-disk", "second-disk")[machine]).exists():
        torch.save(rows[30:] * 2 if RANK else rows, cache)
    rows = torch.load(cache)
if "needs_rank_0" in features and RANK > 0:
    dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=5))
for stage in range(2 if "twice" in features else 1):
    if (result := FOLDER / f"stage-{stage}.pt").exists():
        model.load_state_dict(torch.load(result))
        continue
    _has_saved = any(FOLDER.glob("out/checkpoint-*"))
    trainer = Trainer(model, args, Collator(), Stream() if "stream" in features else rows, callbacks=[Callback()])
    if "logs" in features and RANK == 0:
        trainer.add_callback(Writer())
    try:
        trainer.train(resume_from_checkpoint="resumes" in features or ("weights_only" in features and _has_saved))
    except ValueError:
        if "or_begins" not in features:
            raise
        trainer.train()
    assert "counts" not in features or len(set_ups) == 1
    if "evaluates" in features:
        trainer.evaluate()
    if "skips" in features and RANK == 0:
        torch.save(model.state_dict(), result)
if RANK == 0:
    torch.save([*model.state_dict().values(), torch.tensor(evaluations)], FOLDER / "whole-weights.pt")
