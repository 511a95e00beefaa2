"""The training script of the end-to-end tests: a collective in each step, logged and steered through files.

In the folder that it is given:
  steps/POD   one line for each step: time, rank, world size, process id, group id
  starts/POD  one line each time the script starts
  finish      makes every rank return, after the same step
  linger      keeps rank 0 from exiting after that
  raise-POD   makes that pod raise, once; it may hold an exit code to use instead
  hang        makes rank 0 stop stepping, once
  raise       makes rank 0 raise, every time
  no-torch    makes it use plain sockets, so that a test which is about pods does not wait for torch to be imported
"""

import gc
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

folder, pod = Path(sys.argv[1]), os.environ.get("ELASTICJOB_POD_NAME", socket.gethostname())
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def log(kind, *words):
    with (folder / kind / pod).open("a") as file:
        print(time.clock_gettime(time.CLOCK_REALTIME), *words, file=file)


class Gloo:
    def __init__(self):
        gc.disable()  # it slows the import
        import torch

        self.torch = torch
        log("starts", os.getpid())
        torch.distributed.init_process_group("gloo")
        # An optimizer costs seconds of imports, unless the worker was started warm.
        self.optimizer = "torch._dynamo" in sys.modules and torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    def all_reduce(self, number):
        self.torch.distributed.all_reduce(total := self.torch.tensor([number]))
        return total.item()

    def close(self):
        self.torch.distributed.destroy_process_group()


class Sockets:
    """Waits for a silent peer and crashes with a dead one, as gloo does. Each pod must have an address of its own."""

    PORT, optimizer = 29999, None

    def __init__(self):
        log("starts", os.getpid())
        self.peers = []
        if rank == 0:
            with socket.create_server(("", self.PORT)) as server:
                self.peers = [server.accept()[0] for _ in range(1, world)]
        while rank and not self.peers:
            time.sleep(0.05)
            with suppress(OSError):
                self.peers = [socket.create_connection((os.environ["MASTER_ADDR"], self.PORT))]

    def all_reduce(self, number):
        try:
            total = number + sum(map(self._receive, self.peers)) if rank == 0 else number
            for peer in self.peers:
                peer.sendall(total.to_bytes(8))
            return total if rank == 0 else self._receive(self.peers[0])
        except OSError:
            raise RuntimeError("Connection closed by peer, in gloo's words") from None

    def close(self):
        for peer in self.peers:
            peer.close()

    def _receive(self, peer):
        if not (data := peer.recv(8, socket.MSG_WAITALL)):
            raise ConnectionError
        return int.from_bytes(data)


group = Sockets() if (folder / "no-torch").exists() else Gloo()
group_id = group.all_reduce(int.from_bytes(os.urandom(4), "big"))

while True:
    finish = group.all_reduce(int((folder / "finish").exists()))
    log("steps", rank, world, os.getpid(), group_id)
    if group.optimizer:
        group.optimizer.step()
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

group.close()
while rank == 0 and (folder / "linger").exists():
    time.sleep(0.1)
