"""FSDP on a changing number of nodes, with a small network that learns a product.

No rank holds the whole model, so each round starts from a `torch.distributed.checkpoint`, which reshards as it loads.
On a planned change the ranks save together first, and lose nothing.
"""

import argparse
import os
import shutil
import signal
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

GLOBAL_BATCH = 24


def complete_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. `.metadata` is written last, once every rank's shard is there."""
    return sorted(metadata.parent for metadata in folder.glob("step-*/.metadata"))


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def load(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    latest = [complete_checkpoints(folder)[-1:]]
    dist.broadcast_object_list(latest)  # so that all agree
    if not latest[0]:
        return 0
    state = state_of(model, optimizer, 0)
    dcp.load(state, checkpoint_id=latest[0][0])
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return int(state["step"])


def save(folder: Path, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    dcp.save(state_of(model, optimizer, step), checkpoint_id=folder / f"step-{step:09}")
    if dist.get_rank() == 0:
        for old in set(folder.glob("step-*")) - set(complete_checkpoints(folder)[-2:]):
            shutil.rmtree(old)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for checkpoints, on storage that all nodes share")
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step, to have time to watch")
    options = parser.parse_args()

    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1))
    fully_shard(model, mesh=init_device_mesh(device, (world,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    step, stopping = load(options.folder, model, optimizer), False
    while step < options.steps and not stopping:
        batch = torch.randn(GLOBAL_BATCH, 3, generator=torch.Generator().manual_seed(step))
        points = batch[rank::world].to(device)
        ((model(points) - points.prod(1, keepdim=True)).square().sum() * world / GLOBAL_BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        print(f"step {step} ranks {world}", flush=True)
        time.sleep(options.pause)

        # The signal may reach the ranks in different steps, and they must all save the same one.
        votes = torch.tensor([len(signals)])
        dist.all_reduce(votes)
        stopping = bool(votes)
        if stopping or step % 20 == 0:
            save(options.folder, model, optimizer, step)

    if not stopping:
        weights = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
        if rank == 0:
            torch.save({"step": step, "model": weights}, options.folder / "final.pt")
    dist.barrier()  # Python aborts if it ends while a thread of gloo's is still freeing a collective's tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
