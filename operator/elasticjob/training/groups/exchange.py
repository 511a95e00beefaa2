"""Gathers what the ranks tell each other in every step, in one collective of log N hops.

Each exchange also says which ranks want to stop. So all stop at the same commit, however far apart they get the order.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from elasticjob.training.groups import messages


class Stop(IntEnum):
    """Whether a rank wants training to stop."""

    NO = 0
    TOGETHER = 1  # once all ranks do
    NOW = 2  # whatever the others want
    SWITCH = 3  # once all ranks do, to go straight on to a prepared round


class Message(NamedTuple):
    """One feature's part in an exchange. All ranks must send the same kinds, of the same sizes."""

    own: Tensor  # of bytes, on the CPU
    receive: Callable[[Tensor], None]  # it is given a row for each rank


class Exchange:
    """One rank's control exchanges in a round. All ranks must run them at the same points."""

    def __init__(self, wants_stop: Callable[[], Stop]) -> None:
        self._wants_stop = wants_stop
        self.is_stop_agreed = self.is_switch = False  # the same on all ranks

    def run(self, *offered: Message | None) -> None:
        """Sends those messages to all ranks, and receives theirs in that order. It is also a barrier.

        A receiver may run a further collective, which can fail. So pass first what must not be lost.
        """
        sent = [Message(torch.tensor([self._wants_stop()], dtype=torch.uint8, device="cpu"), self._note_stops)]
        sent += [message for message in offered if message]
        rows = messages.gather_rows(torch.cat([message.own for message in sent]))
        for message, columns in zip(sent, rows.split([len(m.own) for m in sent], dim=1), strict=True):
            message.receive(columns)

    def _note_stops(self, rows: Tensor) -> None:
        wishes = {wish for (wish,) in rows.tolist()}
        self.is_stop_agreed |= Stop.NOW in wishes or Stop.NO not in wishes
        self.is_switch |= Stop.SWITCH in wishes
