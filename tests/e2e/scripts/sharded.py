"""Trains a sharded model, and saves it only on SIGTERM, with `torch.distributed.checkpoint`.

The checkpoint waits for the file `go-on`, so a test can make it as slow as it likes.
"""

import json
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

folder, signals = Path(sys.argv[1]), []
signal.signal(signal.SIGTERM, lambda *_: signals.append(True))
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(8, 12), mesh=init_device_mesh("cpu", (world,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def note(name, step):
    weight = model.weight.full_tensor().tolist()
    facts = {"step": step, "rows": len(model.weight.to_local()), "weight": weight, "signalled": bool(signals)}
    (folder / f".{name}").with_suffix(f".{rank}").write_text(json.dumps(facts))
    (folder / f".{name}").with_suffix(f".{rank}").rename(folder / f"{name}-{rank}-of-{world}")


state = {"model": model.state_dict(), "step": 0}
if (folder / "checkpoint/.metadata").exists():
    dcp.load(state, checkpoint_id=folder / "checkpoint")
note("loaded", step := state["step"])

# It goes on until every rank has had the signal, so it saves only if all of them get one.
while True:
    everyone = torch.tensor([len(signals)])
    dist.all_reduce(everyone, dist.ReduceOp.MIN)
    if everyone:
        break
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    step += 1
    time.sleep(0.1)

note("saving", step)
while not (folder / "go-on").exists():
    time.sleep(0.1)
dcp.save({"model": model.state_dict(), "step": step}, checkpoint_id=folder / "checkpoint")
dist.destroy_process_group()
