"""Simulates what Python sees of NCCL. The collectives themselves go over each group's gloo, in `backend.cpp`."""

import threading
import types
import weakref

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType
from torch.distributed import distributed_c10d as c10d

from simulated_gpus.counters import counters
from simulated_gpus.cuda import nothing

_backends = weakref.WeakKeyDictionary()
_make_group = c10d._new_process_group_helper
_get_backend, _allreduce = dist.ProcessGroup._get_backend, dist.ProcessGroup.allreduce


class ProcessGroupNCCL:
    supports_splitting = False

    def __init__(self, timeout=None):
        self.options = types.SimpleNamespace(_timeout=timeout)
        self.error, self.aborted = ErrorType.SUCCESS, threading.Event()

    def get_error(self):
        return self.error

    def abort(self):
        self.aborted.set()

    def _get_sequence_number_for_group(self):
        return counters.collectives


def break_link():
    """Fails as after a network error: the watchdog only records it, and the GPU spins until it is aborted."""
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    backend.error = ErrorType.COMM_ERROR
    backend.aborted.wait()


def _make_group_on_gloo(size, rank, ranks, backend, *rest, **options):
    group, store = _make_group(size, rank, ranks, dist.Backend("gloo"), *rest, **options | {"device_id": None})
    if store is not None:
        c10d._world.pg_map[group] = backend, store
        if "nccl" in backend:
            _backends[group] = ProcessGroupNCCL(options.get("timeout"))
    return group, store


def _backend_for(group, device):
    is_nccl = torch.device(device).type == "cuda" and group in _backends
    return _backends[group] if is_nccl else _get_backend(group, device)


def _allreduce_integers_too(group, tensors, *options):
    """NCCL averages integers, and gloo does not."""
    is_average = options and getattr(options[0], "reduceOp", None) == dist.ReduceOp.AVG
    if not (is_average and tensors[0].is_cuda and not tensors[0].is_floating_point()):
        return _allreduce(group, tensors, *options)
    options[0].reduceOp = dist.ReduceOp.SUM
    work = _allreduce(group, tensors, *options)
    tensors[0].floor_divide_(group.size())
    return work


def install():
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    dist.is_nccl_available = c10d.is_nccl_available = lambda: True
    c10d._new_process_group_helper = _make_group_on_gloo
    dist.ProcessGroup._get_backend, dist.ProcessGroup.allreduce = _backend_for, _allreduce_integers_too
    dist.Logger.set_runtime_stats_and_log = nothing  # DDP's statistics need real CUDA events
