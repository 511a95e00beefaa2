"""A plain script for Hugging Face's Trainer: a tiny GPT-2 learns to count.

Nothing here is elastic. As an ElasticJob, it is the same run on any number of nodes.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

VOCABULARY = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for checkpoints; all nodes share it, or the job has a checkpointUrl")
parser.add_argument("--steps", type=int, default=240)
parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step, to have time to watch")
options = parser.parse_args()


class PrintSteps(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        print(f"step {state.global_step}", flush=True)
        time.sleep(options.pause)


set_seed(0)
plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": None, "eos_token_id": None}
model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, **plain))
rows = (torch.randint(VOCABULARY, (1000, 1)) + torch.arange(8)) % VOCABULARY
arguments = TrainingArguments(
    output_dir=str(options.folder),
    max_steps=options.steps,
    per_device_train_batch_size=8,
    learning_rate=1e-3,
    save_steps=20,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
    disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in rows]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[PrintSteps()])
steps = trainer.train().global_step
if trainer.is_world_process_zero():
    torch.save({"step": steps, "model": model.state_dict()}, options.folder / "final.pt")
