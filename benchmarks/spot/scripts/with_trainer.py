"""A plain Trainer script, with nothing elastic in it: with_trainer.py FOLDER [held]"""

import os
import sys
from typing import Any

from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

from benchmarks.spot.scripts.model import FOLDER, Model, Numbers, log_samples, log_step
from benchmarks.spot.workload import ACCUMULATION, BATCH, SAVE_EVERY


class LoggingTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        log_samples(os.environ["MASTER_PORT"], self.state.global_step + 1, inputs["samples"].tolist())
        return super().compute_loss(model, inputs, *arguments, **keywords)


class LogSteps(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        log_step(os.environ["MASTER_PORT"], state.global_step)


set_seed(0)
arguments = TrainingArguments(
    output_dir=str(FOLDER / "output"),
    max_steps=10**6,
    per_device_train_batch_size=BATCH,
    gradient_accumulation_steps=ACCUMULATION,
    train_sampling_strategy="sequential",  # so that a step's number says which samples it should have
    save_steps=SAVE_EVERY,
    auto_find_batch_size="held" in sys.argv[2:],  # it holds a job, and does nothing else while there is memory
    use_cpu=True,
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
)
# A kill can leave half a checkpoint. Trainer writes this file last.
whole = [file.parent for file in FOLDER.glob("output/checkpoint-*/trainer_state.json") if file.stat().st_size]
newest = max(whole, key=lambda folder: int(folder.name.partition("-")[2]), default=None)
trainer = LoggingTrainer(Model(), arguments, train_dataset=Numbers(), callbacks=[LogSteps()])
trainer.train(resume_from_checkpoint=newest and str(newest))
