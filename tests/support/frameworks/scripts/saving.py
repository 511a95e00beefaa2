"""A small Trainer or Lightning script, for what happens to its checkpoints. Its arguments switch features on."""

import os
import resource
import sys
import time
from pathlib import Path

import torch

FOLDER, features = Path(os.environ["OBSERVED"]), set(sys.argv[1:])
OUT = Path(os.environ.get("DISK", FOLDER / "disk")) / (f"out-{time.time_ns()}" if "stamped" in features else "out")
STEPS, SAVE_STEPS = int(os.environ.get("STEPS", 24)), int(os.environ.get("SAVE_STEPS", 4))
RATE = float((FOLDER / "rate").read_text()) if (FOLDER / "rate").exists() else 0.05
torch.manual_seed(0)
rows = [{"x": x, "labels": x.sum()} for x in torch.randn(64, 4)]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(4, 1)
        self.register_buffer(
            "ballast", torch.zeros(1 if "small" in features else int(os.environ.get("BALLAST", 1 << 18)))
        )
        if "tied" in features:  # safetensors refuses to save that
            self.same = self.line

    def forward(self, x, labels):
        loss = (self.line(x).squeeze(1) - labels).square().mean()
        if "held" in features and self.training:
            loss = loss * (1 + torch.distributed.get_rank())
        return {"loss": loss}


def export(model, is_first):
    while (FOLDER / "wait-to-export").exists():
        (FOLDER / "is-exporting").touch()
        time.sleep(0.05)
    if is_first:
        OUT.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), OUT / "final.pt")


def with_trainer():
    import transformers

    class Disk(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            most = 1 << 19 if (FOLDER / "disk-is-full").exists() else resource.RLIM_INFINITY
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, resource.RLIM_INFINITY))

        def on_save(self, args, state, control, **_):
            if state.is_world_process_zero:
                with Path(args.output_dir, f"checkpoint-{state.global_step}", "trainer_state.json").open("a") as file:
                    file.write("\n")
                if "strips" in features and state.global_step > 4:
                    Path(args.output_dir, f"checkpoint-{state.global_step}", "optimizer.pt").unlink()

    class Exporting(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            self.save_model(f"{self.args.output_dir}/export-{self.state.global_step}")

    if "wants_it_empty" in features and OUT.exists() and os.listdir(OUT):  # noqa: PTH208
        sys.exit("The output folder is not empty.")
    options = {"save_steps": SAVE_STEPS, "save_strategy": "no" if "never_saves" in features else "steps"}
    if "best" in features:  # the highest loss is the first, so the best is never the newest
        options |= {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True, "save_total_limit": 1}
        options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    options |= {"auto_find_batch_size": "at_once" in features}  # which holds the job before it has recorded a folder
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": RATE, "adam_epsilon": 1e-3}
    args = transformers.TrainingArguments(str(OUT), **sizes, **options, use_cpu=True, report_to=[])
    kind = Exporting if "exports_beside" in features else transformers.Trainer
    trainer = kind(Net(), args, train_dataset=rows, eval_dataset=rows[:8], callbacks=[Disk()])
    trainer.train()
    export(trainer.model, trainer.is_world_process_zero())


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def on_save_checkpoint(self, checkpoint):
            if "gathers_to_save" in features:
                checkpoint["ranks"] = self.all_gather(torch.tensor(self.global_rank))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), RATE, eps=1e-3)

    saving = {"filename": "only", "enable_version_counter": False} if "one_name" in features else {"save_top_k": -1}
    every = SAVE_STEPS + bool(features & {"gathers_to_save", "ends_unsaved"})
    callbacks = [lightning.pytorch.callbacks.ModelCheckpoint(OUT, every_n_train_steps=every, **saving)]
    nodes = {"accelerator": "cpu", "strategy": "ddp", "devices": 1, "num_nodes": int(os.environ["WORLD_SIZE"])}
    trainer = lightning.Trainer(**nodes, max_steps=STEPS, callbacks=callbacks, default_root_dir=OUT)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(rows, batch_size=2))
    export(module, trainer.is_global_zero)


(with_lightning if "lightning" in features else with_trainer)()
