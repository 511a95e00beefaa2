"""The training script of the end-to-end tests: a collective in each step, logged and steered through files.

In the folder that it is given:
  steps/POD   one line for each step: time, rank, world size, process id, group id
  starts/POD  one line each time the script starts
  finish      makes every rank return, after the same step
  linger      keeps rank 0 from exiting after that
  raise-POD   makes that pod raise, once; it may hold an exit code to use instead
  hang        makes rank 0 stop stepping, once
  raise       makes rank 0 raise, every time
"""

import gc
import os
import socket
import sys
import time
from pathlib import Path

gc.disable()  # it slows the import, which is most of what these tests wait for
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

folder, pod = Path(sys.argv[1]), os.environ.get("ELASTICJOB_POD_NAME", socket.gethostname())


def log(kind, *words):
    with (folder / kind / pod).open("a") as file:
        print(time.clock_gettime(time.CLOCK_REALTIME), *words, file=file)


log("starts", os.getpid())
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
group = [os.urandom(4).hex()]
dist.broadcast_object_list(group)
# An optimizer costs seconds of imports, unless the worker was started warm.
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)]) if "torch._dynamo" in sys.modules else None

while True:
    finish = torch.tensor([int((folder / "finish").exists())])
    dist.all_reduce(finish)
    log("steps", rank, world, os.getpid(), group[0])
    if optimizer:
        optimizer.step()
    if rank == 0 and (folder / "hang").exists():
        (folder / "hang").unlink()
        time.sleep(600)
    if finish:
        break
    if (order := folder / f"raise-{pod}").exists():
        code = order.read_text()
        order.unlink()
        raise SystemExit(int(code)) if code else ValueError(f"bad batch in {pod}")
    if rank == 0 and (folder / "raise").exists():
        raise ValueError("the loss is NaN")
    time.sleep(0.1)

dist.destroy_process_group()
while rank == 0 and (folder / "linger").exists():
    time.sleep(0.1)
