"""Runs a function on several ranks, each a process of its own, with no agent and no etcd."""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from elasticjob.training.groups.group import Group

_processes = multiprocessing.get_context("forkserver")
# Without these, each rank would take seconds to start.
_OF_TORCH = ["torch._dynamo", *(f"torch.distributed.{name}" for name in ("fsdp", "optim", "checkpoint.format_utils"))]
_OF_OURS = [__name__, "tests.support.sharded.script", "elasticjob.training.runner"]
_processes.set_forkserver_preload([*_OF_TORCH, *_OF_OURS, "pytest"])


def on_ranks(size, function, *arguments):
    """The results of `function(group, *arguments)`, in rank order. The group is formed, as at the start of a round."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with ProcessPoolExecutor(size, _processes, max_tasks_per_child=1) as pool:
        calls = [pool.submit(_as_rank, rank, size, store.port, function, arguments) for rank in range(size)]
        if errors := [error for call in calls if (error := call.exception())]:
            raise BaseExceptionGroup("some ranks failed", errors)
        return [pickle.loads(call.result()) for call in calls]


def _as_rank(rank, size, port, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    group = Group({"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": rank, "WORLD_SIZE": size})
    group.form(timedelta(seconds=60), gpu=None)
    result = function(group, *arguments)
    if not group.scope.is_stopping:
        dist.barrier()  # a rank that exits would break off its peers' last collective
    return pickle.dumps(result)  # multiprocessing would send a tensor as memory that ends with this process


@contextmanager
def formed_alone(gpu=None):
    """A round of one rank, in this process."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = Group({"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "RANK": 0, "WORLD_SIZE": 1})
    group.form(timedelta(seconds=60), gpu)
    try:
        yield group
    finally:
        group.close()
