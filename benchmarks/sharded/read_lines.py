"""The script with a stream: a small model that reads lines from files that can seek.

It takes 50 ms over a step, unless the file `hurry` in its folder has a later step.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import elasticjob


class Lines:
    def __init__(self, path):
        self._path, self._offset = path, 0

    def __iter__(self):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                self._offset += len(line)
                yield torch.tensor(json.loads(line))

    def state_dict(self):
        return {"offset": self._offset}

    def load_state_dict(self, saved):
        self._offset = saved["offset"]


torch.set_num_threads(1)
folder = Path(sys.argv[1])
log = (folder / "steps" / socket.gethostname()).open("a", buffering=1)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
state = elasticjob.State(model=model, optimizer=optimizer)
stream = elasticjob.Stream(state, sorted(folder.glob("*.jsonl")), Lines, global_batch_size=24)


@elasticjob.run
def train(state):
    ddp = DistributedDataParallel(model)
    for batch in stream:
        time.sleep(0.05 * (state.step >= int((folder / "hurry").read_text())))
        optimizer.zero_grad()
        (ddp(batch).square().mean() * stream.loss_weight).backward()
        optimizer.step()
        print(time.time(), dist.get_rank(), dist.get_world_size(), os.getpid(), "-", state.step + 1, file=log)
        state.commit()


train(state)
