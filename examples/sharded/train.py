"""Fine-tunes a language model with FSDP2 on a stream of text files, cut into samples of equal length.

It needs `transformers`, and s3fs if its checkpoints go to S3. It runs alike under `torchrun` and an ElasticJob.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import elasticjob

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", type=Path, help="a folder of .txt files. The last is held out")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("--checkpoint-dir", help="a URL such as s3://bucket/run, or a folder that all nodes share")
parser.add_argument("--output", help="a folder for the tuned model")
parser.add_argument("--steps", type=int, help="by default, it reads the texts once")
parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
parser.add_argument("--batch", type=int, default=12, help="samples in a step, over all ranks")
options = parser.parse_args()

device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
tokenizer = AutoTokenizer.from_pretrained(options.model)
*files, held_out = sorted(options.texts.glob("*.txt"))


def read(file: Path) -> Iterator[torch.Tensor]:
    tokens = tokenizer(file.read_text(), verbose=False).input_ids
    for start in range(0, len(tokens) - options.length + 1, options.length):
        yield torch.tensor(tokens[start : start + options.length])


def build(is_new: bool) -> Any:
    """Each rank allocates only its own shards. At the job's start, rank 0 deals the pretrained weights out."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*(m for m in model.modules() if type(m).__name__ in model._no_split_modules), model]:
        fully_shard(module, mesh=mesh)
    model.to_empty(device=device)
    for module in model.modules():
        if list(module.buffers(recurse=False)):  # such as rotary frequencies, which no state_dict has
            model._init_weights(module)
    if is_new:
        weights = AutoModelForCausalLM.from_pretrained(options.model).state_dict() if dist.get_rank() == 0 else {}
        set_model_state_dict(model, weights, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    return model


@torch.no_grad()
def evaluate(model: Any) -> None:
    """All ranks take part, since each has only a part of the model."""
    batch = torch.stack(list(read(held_out))[:16]).to(device)
    loss = model.eval()(batch, labels=batch).loss
    model.train().reshard()
    if dist.get_rank() == 0:
        print(f"held-out loss after step {state.step}: {loss:.4f}", flush=True)


state = elasticjob.State(checkpoint_dir=options.checkpoint_dir)
stream = elasticjob.Stream(state, files, read, global_batch_size=options.batch, max_steps=options.steps, shuffle=100)


@elasticjob.run
def train(state: elasticjob.State) -> None:
    model = build(is_new=state.step == 0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=5)
    state.attach(model=model, optimizer=optimizer, scheduler=scheduler)
    if state.step == 0:
        evaluate(model)
    for batch in stream:
        loss = model(batch.to(device), labels=batch.to(device)).loss
        (loss * stream.loss_weight).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        state.commit()
        print(f"step {state.step} loss {loss.item():.3f} ranks {dist.get_world_size()}", flush=True)


train(state)
evaluate(state.model)
if options.output:
    whole = get_model_state_dict(state.model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        tuned = AutoModelForCausalLM.from_config(state.model.config)
        tuned.load_state_dict(whole)
        tuned.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)
