"""Lets the ranks of a framework's training agree on numbers, in whichever process group they have."""

import os
from collections.abc import Callable

import torch.distributed as dist

from elasticjob.training.groups import messages

Highest = Callable[..., list[int]]  # it returns the maximum of each argument over all ranks, and so is a barrier too


def alone(*numbers: int) -> list[int]:
    """Is the `Highest` of a rank that acts by itself."""
    return list(map(int, numbers))


def in_the_round(*numbers: int) -> list[int]:
    """Is the `Highest` of a process group that we have formed."""
    return [max(column) for column in zip(*messages.gather(alone(*numbers)), strict=True)]


def rank() -> int:
    """Returns this process's rank, which is 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def is_first_on_its_node() -> bool:
    """Whether this process handles its node's files, in case the nodes don't share the folder."""
    return os.environ.get("LOCAL_RANK", "0") == "0"
