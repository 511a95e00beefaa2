"""A script with a sharded model in float64 that reads a Stream, and can be made to fail at any point.

Its folder is used as `resizable`'s is, but only rank 0 writes a result. No size of the model divides by 2 and by 3.
"""

import argparse
import os
import signal
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import elasticjob

FILES, BATCH = [range(start, end) for start, end in [(0, 9), (9, 16), (16, 30), (30, 37)]], 8
SIZE = FILES[-1].stop


class Model(nn.Module):
    def __init__(self, dropout=0):
        super().__init__()
        self.first, self.dropout = nn.Linear(3, 10), nn.Dropout(dropout)
        self.block = nn.Sequential(nn.Linear(10, 14), nn.Tanh(), nn.Linear(14, 10))
        self.frozen, self.last = nn.Linear(10, 10).requires_grad_(False), nn.Linear(10, 1)
        self.wide = nn.Embedding(1001, 33)
        self.tied = nn.Linear(33, 1001, bias=False)
        self.tied.weight = self.wide.weight
        self.register_buffer("scale", torch.ones(1))
        self.double()
        for number, parameter in enumerate(self.parameters()):
            parameter.data.copy_((torch.arange(parameter.numel()).double() + number).sin().view_as(parameter) / 3)

    def forward(self, index):
        x = (3 * index[:, None] + torch.arange(3, device=index.device)).double().cos()
        hidden = self.frozen(self.block(self.dropout(self.first(x * self.scale))))
        return (self.last(hidden) - x.prod(1, keepdim=True)).square().mean() + self.tied(
            self.wide(index)
        ).square().mean()


def build(kind="whole", dropout=0, device="cpu"):
    """What to call, and the parts to attach."""
    model = callable_model = Model(dropout).to(device)
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        callable_model = DistributedDataParallel(model)
        optimizer = ZeroRedundancyOptimizer(trained(model), torch.optim.Adam, lr=1e-3)
    else:
        if kind != "whole":
            shard(model, kind, device)
        optimizer = torch.optim.Adam(trained(model), lr=1e-3)
    decay = torch.optim.lr_scheduler.StepLR(optimizer, 20, 0.9)
    return callable_model, {"model": model, "optimizer": optimizer, "decay": [decay]}


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def shard(model, kind, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    world = dist.get_world_size()
    if kind == "tp":
        both = init_device_mesh(device, (world // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model.block, both["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = both["dp"]
    elif kind == "hsdp" and world % 2 == 0:
        mesh = init_device_mesh(device, (world // 2, 2), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh(device, (world,))
    for module in (model.block, model):
        fully_shard(module, mesh=mesh)


def stream_of(state, **options):
    return elasticjob.Stream(state, FILES, iter, global_batch_size=BATCH, shuffle=5, **{"max_steps": 10**6} | options)


def step(parts):
    parts["optimizer"].step()
    parts["decay"][0].step()
    parts["optimizer"].zero_grad()


def whole_state(parts):
    """All ranks call this, and rank 0 gets every weight and moment."""
    optimizer = getattr(parts["optimizer"], "optim", parts["optimizer"])
    named = dict(parts["model"].named_parameters())
    found = {f"{name}/{key}": value for name, p in named.items() for key, value in optimizer.state.get(p, {}).items()}
    found = {
        name: getattr(t, "full_tensor", t.clone)().cpu() for name, t in (found | parts["model"].state_dict()).items()
    }
    if optimizer is not parts["optimizer"]:
        dist.all_gather_object(rows := [None] * dist.get_world_size(), found)
        found = {name: tensor for row in rows for name, tensor in row.items()}
    return found


def undisturbed(steps):
    """What one process gets with a plain loop over the same batches."""
    (model, parts), state = build(), elasticjob.State()
    state._replica.begin(0)
    for batch in stream_of(state, max_steps=steps):
        model(batch).backward()
        step(parts)
        state._replica.commit()
    return whole_state(parts)


def assert_undisturbed(file):
    result = torch.load(file)
    assert result["begun"] == result["step"] > 0
    torch.testing.assert_close(result["state"], undisturbed(result["step"]), rtol=0, atol=1e-9)


def set_traps(reach):
    """Calls `reach` at the points inside the library."""
    from elasticjob.training.connection import Connection
    from elasticjob.training.model_state.pieces import Piece
    from elasticjob.training.shards import copies, filling, leaving
    from elasticjob.training.storage import sharded

    def trap(owner, name, point, when=lambda *_, **__: True):
        function = getattr(owner, name)

        def call_and_reach(*arguments, **keywords):
            result = function(*arguments, **keywords)
            if when(*arguments, **keywords):
                reach(point)
            return result

        setattr(owner, name, call_and_reach)

    trap(Connection, "send_tensor", "serving")
    trap(Connection, "receive_tensor", "receiving")
    trap(copies.Copies, "_have_all_copied", "settling")
    trap(Piece, "on_host", "capturing", lambda _, is_copy: not is_copy)
    trap(filling, "fill_lasting_parts", "resuming")
    trap(filling, "fill_attached_parts", "filled")
    trap(leaving, "_donate", "donated")
    trap(sharded, "_append", "checkpoint")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kind", choices=["fsdp", "hsdp", "tp", "zero"], default="fsdp")
    parser.add_argument("--interval", type=float, help="between checkpoints; none are written without it")
    parser.add_argument("--url", help="for checkpoints, in place of a folder")
    parser.add_argument("--lag", type=int, default=10)
    parser.add_argument("--dropout", type=float, default=0)
    parser.add_argument("--steps", type=int, default=10**6)
    parser.add_argument("--loaders", type=int, default=0)
    parser.add_argument("--pause", type=float, default=0.02, help="after each step")
    parser.add_argument("--device", default=os.environ.get("TEST_DEVICE", "cpu"))
    options = parser.parse_args()
    folder, pod = options.folder, os.environ.get("ELASTICJOB_POD_NAME", socket.gethostname())
    local_rank, procs = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    os.environ["NCCL_HOSTID"] = f"{pod}-{local_rank}"  # or NCCL would not let ranks share a GPU
    torch.set_num_threads(1)
    torch.manual_seed(int(os.environ.get("RANK", 0)))

    def reach(point):
        order = folder / f"fault-{pod}"
        if local_rank == procs - 1 and order.exists() and (words := order.read_text().split())[:1] == [point]:
            (folder / "victim").write_text(str(os.getpid()))
            order.unlink()
            if words[1] == "raise":
                raise ValueError(f"bad batch in {pod}")
            signal.raise_signal(signal.Signals[words[1]])

    (folder / "steps").mkdir(exist_ok=True)
    set_traps(reach)
    saving = {"checkpoint_dir": options.url or folder / "saved", "checkpoint_interval": options.interval}
    state = elasticjob.State(begun=0, **({} if options.interval is None else saving))
    together = 2 if options.kind == "tp" else 1
    stream = stream_of(state, max_steps=options.steps, num_workers=options.loaders, tensor_parallel_size=together)

    @elasticjob.run
    def train(state):
        model, parts = build(options.kind, options.dropout, options.device)
        reach("built")
        state.attach(**parts, max_lag=options.lag)
        reach("attached")
        for steps, batch in enumerate(stream):
            state.begun += 1
            reach("forward")
            loss = model(batch.to(options.device)) * stream.loss_weight
            loss.register_hook(lambda _: reach("backward"))
            loss.backward()
            step(parts)
            reach("stepped")
            state.commit()
            if local_rank == 0:
                with (folder / "steps" / pod).open("a") as log:
                    place = dist.get_rank(), dist.get_world_size(), os.getpid(), os.environ.get("MASTER_PORT")
                    print(time.time(), *place, state.step, file=log)
            time.sleep(max(options.pause, min(0.2, steps / 200)))  # in a long round, others need the cores
            dist.all_reduce(is_told := torch.tensor([int((folder / "finish").exists())]))
            if is_told:
                return

    train(state)
    result = whole_state({"model": state.model, "optimizer": state.optimizer})
    if dist.get_rank() == 0:
        torch.save({"state": result, "step": state.step, "begun": state.begun}, folder / "result-0.pt")


if __name__ == "__main__":
    main()
