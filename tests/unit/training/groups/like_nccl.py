"""A process group for CPUs that fails as NCCL does.

An abort raises nothing. It ends the collectives that are under way, on every rank, with garbage in their tensors.
"""

import pickle
import time

import torch
import torch.distributed as dist
from torch.futures import Future

from elasticjob.training.groups import nccl

GARBAGE = 777


class LikeNccl(dist.ProcessGroup):
    """It takes NCCL's place in this process. Its collectives go through the round's store, which outlives an abort."""

    def __init__(self, group, store):
        super().__init__(group.rank, group.size)
        self._store, self._count = store, 0
        self.before_collective = lambda: None
        nccl.backends, nccl.wait, nccl.abort = (lambda: [self]), (lambda: None), self._abort_all
        group.gpu = torch.device("cuda")

    def getBackendName(self):
        return "like-nccl"

    def _get_sequence_number_for_group(self):
        return self._count

    def _abort_all(self, *_):
        self._store.set("aborted", "yes")
        return True

    def allreduce(self, tensors, _=None):
        return self._run(tensors[0], tensors, lambda rows: [sum(rows)])

    def broadcast(self, tensors, options):
        return self._run(tensors[0], tensors, lambda rows: [rows[options.rootRank]])

    def allgather(self, outputs, inputs, _=None):
        return self._run(inputs[0], outputs[0], list)

    def _run(self, own, outputs, combine):
        self.before_collective()
        self._count += 1
        keys = [f"{self._count}/{rank}" for rank in range(self.size())]
        if not self._store.check(["aborted"]):
            self._store.set(keys[self.rank()], pickle.dumps(own.detach().clone()))
        while not self._store.check(keys) and not self._store.check(["aborted"]):
            time.sleep(0.001)
        if self._store.check(keys):
            for output, result in zip(outputs, combine([pickle.loads(self._store.get(k)) for k in keys]), strict=True):
                output.detach().copy_(result)
        else:
            for output in outputs:
                output.detach().fill_(GARBAGE)
        (future := Future()).set_result(outputs)
        return torch._C._distributed_c10d._create_work_from_future(future)
