"""A script that uses the library, in float64, and can be made to fail at any point of a step.

In the folder that it is given:
  steps/POD   one line for each commit of the pod's first process, as the probe writes, with the round's port
  fault-POD   "POINT SIGNAL": the pod's last process sends itself that signal on reaching that point, once
  bulk        makes rank 0 send 256 MB at the end of the epoch
  finish      makes every rank return at the end of the epoch, and write result-RANK.pt
"""

import argparse
import ctypes
import gc
import os
import signal
import socket
import time
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import elasticjob
from elasticjob.training.groups import handshake
from elasticjob.training.round import Round

SIZE, BATCH = 37, 12  # the last batch of an epoch has one sample, which is fewer than any world
MALLOC_INFO = ctypes.CDLL(None).mallinfo2


class Model(nn.Module):
    def __init__(self, wide):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        for number, parameter in enumerate(self.layers.parameters()):
            parameter.data = (torch.arange(parameter.numel()).double() + number).sin().view_as(parameter)
        self.uses = nn.Parameter(torch.zeros(SIZE).double())  # each use of a sample adds 1, through the reduction
        ramp = torch.arange(100_000 * wide).double().view(wide, 1000, 100).sin()
        self.wide = nn.ParameterList(
            row.t() if number % 2 else row for number, row in enumerate(map(torch.clone, ramp))
        )
        self.register_buffer("scale", torch.full([1], 0.5).double(), persistent=False)

    def forward(self, index, x, y, batch_size):
        of_wide = sum((parameter - 2).square().sum() for parameter in self.wide) * (2 + x.mean())
        return (self.layers(x * self.scale) - y).square().mean() - batch_size * self.uses[index].mean() + of_wide


def build(device="cpu", wide=0):
    model = Model(wide).to(device)
    adam = torch.optim.Adam([*model.layers.parameters(), *model.wide], lr=1e-3)
    counter = torch.optim.SGD([model.uses], lr=1)
    x = torch.arange(3.0 * SIZE).double().cos().view(SIZE, 3)
    dataset = TensorDataset(torch.arange(SIZE), x, x.prod(1, keepdim=True))
    return {
        "model": model,
        "adam": adam,
        "counter": counter,
        "decay": [torch.optim.lr_scheduler.StepLR(adam, 20, 0.9)],
    }, dataset


def oddments(device, mark):
    """Tensors of every awkward kind, filled with a mark. A hand-over must leave them all with the same one."""
    holder = nn.Module()
    shapes = {"large": (200, 200), "scalar": (), "empty": (0, 3), "odd": (3,)}
    for name, shape in shapes.items():
        for dtype in (torch.bfloat16, torch.int64):
            holder.register_buffer(f"{name}{dtype.itemsize}", torch.full(shape, mark % 200, dtype=dtype, device=device))
    holder.register_buffer("transposed", (torch.arange(40_000, device=device).view(400, 100) + mark % 200).t())
    holder.register_buffer("tied", holder.large8)
    return holder


def step(parts, scaler):
    """A GradScaler scales by powers of two, so it changes no result."""
    for name in ("adam", "counter"):
        scaler.step(parts[name])
    scaler.update()
    parts["decay"][0].step()
    parts["model"].zero_grad()


def assert_undisturbed(file):
    """That result is what one process gets with a plain loop over the same batches. Returns its mark."""
    result = torch.load(file, map_location="cpu")
    parts, dataset = build(wide=sum(name.startswith("wide") for name in result["model"]))
    sampler = elasticjob.Sampler(elasticjob.State(), SIZE, global_batch_size=BATCH, epochs=10**6)
    for _, batch in zip(range(result["step"]), sampler, strict=False):
        parts["model"](*dataset[batch], len(batch)).backward()
        step(parts, torch.amp.GradScaler("cpu", enabled=False))
    exactly = {"rtol": 0, "atol": 1e-9}
    torch.testing.assert_close(result["model"], parts["model"].state_dict(), **exactly)
    torch.testing.assert_close(result["adam"]["state"], parts["adam"].state_dict()["state"], **exactly)
    epochs = result["step"] / sampler.steps_per_epoch
    torch.testing.assert_close(result["model"]["uses"], torch.full([SIZE], epochs).double(), **exactly)
    torch.testing.assert_close(result["oddments"], oddments("cpu", int(result["oddments"]["scalar8"])).state_dict())
    assert result["begun"] == result["step"] > 0
    return int(result["oddments"]["scalar8"])


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def census():
    """Threads, descriptors, objects, and bytes allocated. Unlike resident pages, those leave out malloc's caches."""
    gc.collect()
    MALLOC_INFO.restype = MallocInfo
    counts = MALLOC_INFO().counts
    kinds = (len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd"))
    return *kinds, len(gc.get_objects()), counts[4] + counts[7]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--loaders", type=int, default=0)
    parser.add_argument("--micro", type=int)
    parser.add_argument("--interval", type=float, help="between checkpoints; none are written without it")
    parser.add_argument("--url", help="for checkpoints, in place of a folder")
    parser.add_argument("--log-before-commit", action="store_true")
    parser.add_argument("--wide", type=int, default=0, help="more parameters, of 800 kB each")
    parser.add_argument("--scaler", action="store_true")
    parser.add_argument("--faulty", help="a machine whose gradients are NaN from step 12 on")
    parser.add_argument("--pause", type=float, default=0.02, help="after each step")
    parser.add_argument("--timeout", type=int, default=1800)
    parser.add_argument("--device", default=os.environ.get("TEST_DEVICE", "cpu"))
    options = parser.parse_args()
    folder, pod = options.folder, os.environ.get("ELASTICJOB_POD_NAME", socket.gethostname())
    local_rank, procs = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    os.environ["NCCL_HOSTID"] = f"{pod}-{local_rank}"  # or NCCL would not let ranks share a GPU
    torch.set_num_threads(1)
    if options.device == "cuda":
        torch.cuda.set_device(local_rank % torch.cuda.device_count())

    def reach(point):
        order = folder / f"fault-{pod}"
        chosen = local_rank == (0 if point == "checkpoint" else procs - 1)
        if chosen and order.exists() and (words := order.read_text().split())[:1] == [point]:
            (folder / "victim").write_text(str(os.getpid()))
            order.unlink()
            if words[1] == "raise":
                raise ValueError(f"bad batch in {pod}")
            if words[1] == "break-link":
                import_module("simulated_gpus.nccl").break_link()
            else:
                signal.raise_signal(signal.Signals[words[1]])  # after os.kill, this thread would run on for a moment

    def tripping(function, point, when):
        def wrapper(first, *arguments, **keywords):
            result = function(first, *arguments, **keywords)
            if when(first, *arguments, **keywords):
                reach(point)
            return result

        return wrapper

    dist.broadcast = tripping(
        dist.broadcast, "handover", lambda data, *_, **__: data.numel() == 200 * 200 * 2
    )  # an oddment
    dist.Store.multi_get = tripping(dist.Store.multi_get, "connecting", lambda *_: True)
    stop = Round.stop_if_due
    Round.stop_if_due = lambda current, is_agreed: (is_agreed and reach("stopping"), stop(current, is_agreed))
    dist.init_process_group = tripping(dist.init_process_group, "switching", lambda *_, **__: True)
    handshake.authenticate = tripping(handshake.authenticate, "authenticated", lambda *_: True)  # just before NCCL
    torch.save = tripping(torch.save, "checkpoint", lambda _, file: getattr(file, "name", "").endswith("partial"))
    parts, dataset = build(options.device, options.wide)
    parts["model"].layers[0].weight.register_hook(lambda _: reach("backward"))
    saving = (
        {}
        if options.interval is None
        else {"checkpoint_dir": options.url or folder / "saved", "checkpoint_interval": options.interval}
    )
    scaler = torch.amp.GradScaler(options.device, growth_interval=50, enabled=options.scaler)
    state = elasticjob.State(begun=0, scaler=scaler, oddments=oddments(options.device, os.getpid()), **parts, **saving)
    sampler = elasticjob.Sampler(state, SIZE, global_batch_size=BATCH, epochs=10**6, micro_batch_size=options.micro)

    def pause(steps):
        """Rank 0 starts its checkpoints at a commit, so this is when another rank can be lost during one.

        It slows down in a long round, in which the test is waiting for other processes that need the cores.
        """
        for _ in range(10):
            time.sleep(max(options.pause, min(0.2, steps / 200)) / 10)
            if dist.get_rank() and (folder / f"fault-{pod}").exists() and any(folder.glob("saved/*.claim")):
                reach("checkpoint")

    def send_bulk():
        """The receiver's fault strikes with the transfer under way."""
        data = torch.full([1 << 28], int(dist.get_rank() == 0), dtype=torch.uint8)
        if dist.get_rank() == 0:
            dist.broadcast(data, 0)
            return
        transfer = dist.broadcast(data, 0, async_op=True)
        while not data[0]:
            time.sleep(0)
        (folder / "bulk").unlink()
        reach("bulk")
        transfer.wait()

    @elasticjob.run(timeout=timedelta(seconds=options.timeout))
    def train(state):
        ddp = DistributedDataParallel(state.model)
        entered, first_step = os.environ.get("MASTER_PORT"), state.step
        if (folder / "census").exists():
            print("census", *census())
        loader = DataLoader(dataset, batch_sampler=sampler, num_workers=options.loaders)
        for batches in sampler.steps(loader, ddp):
            state.begun += 1
            size = min(BATCH, SIZE - state.step % sampler.steps_per_epoch * BATCH)
            for batch in batches:
                reach("forward")
                loss = ddp(*(tensor.to(options.device) for tensor in batch), size)
                if options.faulty and options.faulty == os.environ["ELASTICJOB_MACHINE"] and state.step >= 11:
                    loss = loss * torch.nan
                scaler.scale(loss * sampler.loss_weight).backward()
            step(parts, scaler)
            if options.log_before_commit:
                (folder / f"stepped-{pod}").write_text(str(state.step))
            reach("stepped")
            if options.log_before_commit:
                dist.all_reduce(torch.zeros(1, device=options.device))
            state.commit()
            if local_rank == 0:
                with (folder / "steps" / pod).open("a") as log:
                    print(time.time(), dist.get_rank(), dist.get_world_size(), os.getpid(), entered, file=log)
            pause(state.step - first_step)
            if state.step % sampler.steps_per_epoch == 0:
                orders = torch.tensor([int((folder / name).exists()) for name in ("finish", "bulk")])
                dist.all_reduce(orders)
                if orders[0]:
                    return
                if orders[1]:
                    send_bulk()

    train(state)
    result = {name: parts[name].state_dict() for name in ("model", "adam")} | {"oddments": state.oddments.state_dict()}
    torch.save(result | {"step": state.step, "begun": state.begun}, folder / f"result-{dist.get_rank()}.pt")


if __name__ == "__main__":
    main()
