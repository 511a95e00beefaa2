"""Hugging Face's Trainer on a changing number of nodes, with a tiny GPT-2 that learns to count.

Left to itself, Trainer would change the global batch with the world size, and so resume at the wrong place in the
data. It would also resume from a checkpoint that a lost node had left half written.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

GLOBAL_BATCH, MICRO_BATCH = 24, 4
VOCABULARY = 32
COMPLETE = "complete"


class Elastic(TrainerCallback):
    """Marks the checkpoints that every rank has finished, and saves one when the job is about to change."""

    def __init__(self, pause: float) -> None:
        self.pause, self.signalled, self.stopped = pause, False, False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The signal may reach the ranks in different steps, and they must all stop after the same one.
        votes = torch.tensor([int(self.signalled)])
        dist.all_reduce(votes)
        if votes:
            control.should_save = control.should_training_stop = self.stopped = True
        print(f"step {state.global_step} ranks {args.world_size}", flush=True)
        time.sleep(self.pause)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        dist.barrier()
        if args.process_index == 0:
            Path(args.output_dir, f"checkpoint-{state.global_step}", COMPLETE).touch()


def latest_complete_checkpoint(folder: Path) -> str | None:
    """Partial ones are deleted, or they would count towards save_total_limit."""
    found: list[str | None] = [None]
    if dist.get_rank() == 0:
        for path in sorted(folder.glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2])):
            if (path / COMPLETE).exists():
                found = [str(path)]
            else:
                shutil.rmtree(path)
    dist.broadcast_object_list(found)
    return found[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for checkpoints, on storage that all nodes share")
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step, to have time to watch")
    options = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    accumulation, rest = divmod(GLOBAL_BATCH, MICRO_BATCH * dist.get_world_size())
    if rest:
        sys.exit(f"{dist.get_world_size()} ranks can't share a batch of {GLOBAL_BATCH}; correct allowedNodes")

    set_seed(0)
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": None, "eos_token_id": None}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, **plain))
    # A whole number of global batches: Trainer fills a short one up, in a way that depends on the world size.
    rows = (torch.randint(VOCABULARY, (40 * GLOBAL_BATCH, 1)) + torch.arange(8)) % VOCABULARY
    arguments = TrainingArguments(
        output_dir=str(options.folder),
        max_steps=options.steps,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=accumulation,
        learning_rate=1e-3,
        save_steps=20,
        save_total_limit=2,
        use_cpu=not on_gpu,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    elastic = Elastic(options.pause)
    trainer = Trainer(
        model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows], callbacks=[elastic]
    )
    checkpoint = latest_complete_checkpoint(options.folder)
    # Given a checkpoint of the last step, Trainer would take one more.
    if checkpoint and checkpoint.endswith(f"-{options.steps}"):
        model.load_state_dict(GPT2LMHeadModel.from_pretrained(checkpoint).state_dict())
        steps = options.steps
    else:
        steps = trainer.train(resume_from_checkpoint=checkpoint).global_step
    if not elastic.stopped and dist.get_rank() == 0:
        torch.save({"step": steps, "model": model.state_dict()}, options.folder / "final.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
