"""Fine-tunes distilgpt2 on a text file. Without one, it learns Python's own reference manual.

It needs `transformers`, and runs alike under `python`, `torchrun` and an ElasticJob.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import elasticjob

HELD_OUT = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("--text", type=Path)
parser.add_argument("--checkpoint-dir", help="a folder on storage that all nodes share")
parser.add_argument("--output", help="a folder for the tuned model")
parser.add_argument("--samples", type=int, help="use only this many")
parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
parser.add_argument("--batch", type=int, default=12, help="samples in a step, over all ranks")
parser.add_argument("--micro-batch", type=int, default=4, help="samples that fit on a rank at once")
parser.add_argument("--epochs", type=int, default=1)
options = parser.parse_args()

device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
tokenizer = AutoTokenizer.from_pretrained(options.model)
text = options.text.read_text() if options.text else "\n".join(dict.fromkeys(topics.values()))
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) // options.length <= HELD_OUT:
    parser.error(f"the text has {len(tokens)} tokens, and more than {(HELD_OUT + 1) * options.length} are needed")
samples = tokens.unfold(0, options.length, options.length)
samples = samples[torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))]
held_out, dataset = samples[:HELD_OUT].to(device), TensorDataset(samples[HELD_OUT:][: options.samples])

model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(options.model).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=5)
state = elasticjob.State(model=model, optimizer=optimizer, scheduler=scheduler, checkpoint_dir=options.checkpoint_dir)
sampler = elasticjob.Sampler(
    state, len(dataset), global_batch_size=options.batch, micro_batch_size=options.micro_batch, epochs=options.epochs
)


@torch.no_grad()
def evaluate() -> None:
    if dist.get_rank() == 0:
        model.eval()
        print(f"held-out loss after step {state.step}: {model(held_out, labels=held_out).loss:.3f}", flush=True)


@elasticjob.run
def train(state: elasticjob.State) -> None:
    if state.step == 0:
        evaluate()
    model.train()
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    for micro_batches in sampler.steps(DataLoader(dataset, batch_sampler=sampler), ddp):
        optimizer.zero_grad()
        for (batch,) in micro_batches:
            loss = ddp(batch.to(device), labels=batch.to(device)).loss
            (loss * sampler.loss_weight).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        state.commit()
        print(f"step {state.step} loss {loss.item():.3f} ranks {dist.get_world_size()}", flush=True)


train(state)
evaluate()
if options.output and dist.get_rank() == 0:
    state.model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
