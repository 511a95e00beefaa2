"""The same training in a loop for torchft, which has no adapter for Trainer: with_torchft.py FOLDER NUMBER

Each node is a replica group with its own part of the data, as in torchft's examples.
"""

import sys
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport

from benchmarks.spot.scripts.model import FOLDER, Model, log_samples, log_step
from benchmarks.spot.workload import ACCUMULATION, BATCH, FULL_SIZE, SAMPLES, SAVE_EVERY

ADDRESS, TIMEOUT, NUMBER = "127.0.0.1", timedelta(seconds=3), int(sys.argv[2])
CHECKPOINT = FOLDER / "checkpoint.pt"  # it is needed only when every node has been lost


def state() -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def load(saved: dict[str, Any]) -> None:
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters())
# All gradients are views of one tensor, so that one reduction serves them.
gradients = torch.zeros(sum(sizes := [parameter.numel() for parameter in model.parameters()]))
for parameter, gradient in zip(model.parameters(), gradients.split(sizes), strict=True):
    parameter.grad = gradient.view_as(parameter)
store, group = dist.TCPStore(ADDRESS, 0, is_master=True, wait_for_workers=False), torchft.ProcessGroupGloo(TIMEOUT)
manager = torchft.Manager(
    *(group, load, state),
    min_replica_size=1,
    timeout=TIMEOUT,
    rank=0,
    world_size=1,
    store_addr=ADDRESS,
    store_port=store.port,
    replica_id=str(NUMBER),
    hostname=ADDRESS,
    checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
)
if CHECKPOINT.exists():
    load(saved := torch.load(CHECKPOINT))
    manager.load_state_dict(saved["manager"])

batches = (torch.arange(first, first + BATCH) % SAMPLES for first in count(NUMBER * BATCH, FULL_SIZE * BATCH))
while True:
    manager.start_quorum()
    gradients.zero_()
    for batch in (own := [next(batches) for _ in range(ACCUMULATION)]):
        (model(batch)["loss"] / ACCUMULATION).backward()
    manager.allreduce(gradients).wait()
    if manager.should_commit():
        optimizer.step()
        step, rank, quorum = manager.current_step(), manager.participating_rank(), manager._quorum_id
        if rank is not None:  # else it has only been given the state, and its gradients were left out
            log_samples(quorum, step, torch.cat(own).tolist())
            log_step(quorum, step)
        if rank == 0 and step % SAVE_EVERY == 0:
            torch.save(state() | {"manager": manager.state_dict()}, partial := FOLDER / f"partial-{NUMBER}")
            partial.replace(CHECKPOINT)
