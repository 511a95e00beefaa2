"""Lets the ranks of a framework's training agree on numbers, in whichever process group they have."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch.distributed as dist

from elasticjob.protocol.environment import ROUND_VARIABLE
from elasticjob.training.groups import messages

_POLL_SECONDS = 0.2

Result = TypeVar("Result")
Highest = Callable[..., list[int]]  # it returns the maximum of each argument over all ranks, and so is a barrier too


def alone(*numbers: int) -> list[int]:
    """Is the `Highest` of a rank that acts by itself."""
    return list(map(int, numbers))


def in_the_round(*numbers: int) -> list[int]:
    """Is the `Highest` of a process group that we have formed."""
    return [max(column) for column in zip(*messages.gather(alone(*numbers)), strict=True)]


def waiting_for_all(work: Callable[[], Result], highest: Highest) -> Result:
    """Returns `work()` once every rank's is done. They poll, as a transfer can outlast a collective's timeout."""
    if highest is alone:
        return work()
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="elasticjob-transfer", daemon=True).start()
    while True:
        wait([outcome], _POLL_SECONDS)
        if (is_done := outcome.done()) and outcome.exception():
            return outcome.result()
        if highest(not is_done) == [0]:
            return outcome.result()


def current_round() -> str:
    """Returns the number of this process's round, as records store it."""
    return os.environ.get(ROUND_VARIABLE, "")


def rank() -> int:
    """Returns this process's rank, which is 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def is_first_on_its_node() -> bool:
    """Whether this process handles its node's files, in case the nodes don't share the folder."""
    return os.environ.get("LOCAL_RANK", "0") == "0"
