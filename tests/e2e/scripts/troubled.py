"""A plain DDP script whose steps are mostly sleep, and which can be made slow, hung or busy between two steps.

In the folder that it is given:
  steps/POD   one line for each step of the pod's first process, as the probe writes, with the step's number
  trouble     a JSON object, read in each step:
                rank     the rank that is slow or hangs
                factor   how many times as long its steps take
                within   "computing" or "loading", for the slowness or the hang
                hang     "sleep", "spin" or "interpreter": it hangs like that until the file is gone
                pause    "evaluation", "batches" or "checkpoint": rank 0 does that, while the others wait
                seconds  for that long
                uneven   by what share each step's time varies
With the word `resumes` it saves every 100 steps. With `loaders` its DataLoader has a process, and with `library` it
uses the library.
"""

import ctypes
import itertools
import json
import os
import random
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

folder, words = Path(sys.argv[1]), sys.argv[2:]
pod = os.environ.get("ELASTICJOB_POD_NAME", socket.gethostname())
STEP_SECONDS = 0.1
torch.set_num_threads(1)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.Adam(model.parameters())


def trouble():
    with suppress(FileNotFoundError):
        return json.loads((folder / "trouble").read_text())
    return {}


def suffer(within):
    now = trouble()
    if (now.get("rank"), now.get("within", "computing")) != (int(os.environ["RANK"]), within):
        return
    time.sleep(STEP_SECONDS * (now.get("factor", 1) - 1))
    if now.get("hang") == "interpreter":
        ctypes.PyDLL(None).system(f"while [ -e {folder}/trouble ]; do sleep 0.2; done".encode())  # keeps the GIL
    while "hang" in now and os.access(folder / "trouble", os.F_OK):  # hangs here
        time.sleep(0.2 if now["hang"] == "sleep" else 0)


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        suffer("loading")
        return torch.ones(1)


def evaluate(seconds):
    time.sleep(seconds)


def pause(kind, seconds):
    if kind == "evaluation":
        evaluate(seconds)
        return
    with (folder / f"{pod}.weights").open("wb") as file:
        for _ in DataLoader(range(seconds)) if kind == "batches" else range(seconds):
            file.write(bytes(1 << 20) if kind == "checkpoint" else b"")
            time.sleep(1)
    (folder / f"{pod}.weights").unlink()


def train(start, commit):
    ddp, is_first = torch.nn.parallel.DistributedDataParallel(model), dist.get_rank() == 0
    for step, batch in zip(itertools.count(start + 1), DataLoader(Data(), num_workers=int("loaders" in words))):
        now = trouble()
        time.sleep(STEP_SECONDS * (1 + now.get("uneven", 0) * random.uniform(-1, 1)))
        suffer("computing")
        optimizer.zero_grad()
        ddp(batch).sum().backward()
        optimizer.step()
        commit(step)
        if os.environ["LOCAL_RANK"] == "0":
            with (folder / "steps" / pod).open("a") as log:
                place = dist.get_rank(), dist.get_world_size()
                print(time.time(), *place, os.getpid(), os.environ["MASTER_PORT"], step, file=log)
        if is_first and step % 10 == 0:
            time.sleep(2 * STEP_SECONDS)  # as for its logging
        if is_first and "pause" in now:
            pause(now["pause"], now["seconds"])
            (folder / "next").write_text(json.dumps({"uneven": now.get("uneven", 0)}))
            (folder / "next").rename(folder / "trouble")


def save(step):
    if "resumes" in words and step % 100 == 0 and dist.get_rank() == 0:
        torch.save((step, optimizer.state_dict()), folder / "next.pt")
        (folder / "next.pt").rename(folder / "saved.pt")


if "library" in words:
    import elasticjob

    state = elasticjob.State(model=model, optimizer=optimizer, checkpoint_dir=folder / "saved", checkpoint_interval=15)
    elasticjob.run(lambda state: train(state.step, lambda _: state.commit()))(state)
else:
    dist.init_process_group("gloo")
    first = 0
    if (folder / "saved.pt").exists():
        first, saved = torch.load(folder / "saved.pt")
        optimizer.load_state_dict(saved)
    train(first, save)
