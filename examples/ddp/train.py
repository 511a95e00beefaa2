"""An ordinary DDP script: a small network learns to tell three spirals apart.

Nothing here knows about elasticjob. Two habits make any script fit for elastic training:
it resumes from an atomic checkpoint, and its batch does not depend on the number of ranks.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CLASSES = 3
GLOBAL_BATCH = 240


def spirals(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """That step's batch, the same on every rank."""
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(CLASSES, (GLOBAL_BATCH,), generator=generator)
    radius = torch.rand(GLOBAL_BATCH, generator=generator)
    noise = 0.2 * torch.randn(GLOBAL_BATCH, generator=generator)
    angle = 2 * torch.pi * labels / CLASSES + 9 * radius + noise
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


def save(checkpoint: dict[str, object], path: Path) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True, help="a file on storage that all nodes share")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step, to have time to watch")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

    # Rank 0 reads for all, so that they agree even if a stale node is still writing.
    found = [torch.load(options.checkpoint, weights_only=True) if rank == 0 and options.checkpoint.exists() else None]
    dist.broadcast_object_list(found)
    done = 0
    if checkpoint := found[0]:
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        done = checkpoint["step"]
    ddp = DistributedDataParallel(model)
    print(f"rank {rank} of {world} starts after step {done}", flush=True)

    for step in range(done + 1, options.steps + 1):
        points, labels = spirals(step)
        loss = nn.functional.cross_entropy(ddp(points[rank::world]), labels[rank::world], reduction="sum")
        optimizer.zero_grad()
        # DDP averages over ranks. This makes it the mean over the batch, even with unequal shares.
        (loss * world / GLOBAL_BATCH).backward()
        optimizer.step()
        time.sleep(options.pause)

        if step % options.save_every == 0 or step == options.steps:
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                save(
                    {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, options.checkpoint
                )
            print(f"step {step} loss {total.item() / GLOBAL_BATCH:.3f} ranks {world}", flush=True)

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
