"""Sends a virtual rank's micro-batch to the process that is to train on it, and brings back what that has changed."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.virtual.ranks import VirtualRank
from elasticjob.training.groups import messages


def lend(rank: VirtualRank, batch: Any, borrower: int) -> Callable[[], None]:
    """Begins to send the batch. Returns a function that waits for its pass, and updates the rank."""
    wait = messages.begin_sending(_pickled((rank.number, rank.states_and_values, rank.statistics, batch)), borrower)

    def take_back() -> None:
        wait()
        entry, rank.statistics = pickle.loads(messages.receive(borrower))
        rank.entry.update(entry)

    return take_back


def borrow(lender: int) -> tuple[VirtualRank, Any]:
    """Returns the rank and the batch that the lender has sent."""
    number, entry, statistics, batch = pickle.loads(messages.receive(lender))
    return VirtualRank(number, entry, statistics), batch


def give_back(rank: VirtualRank, lender: int) -> None:
    messages.begin_sending(_pickled((rank.states_and_values, rank.statistics)), lender)()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Sends a tensor's own elements, and not all of the storage that it views. It arrives on that process's GPU."""
        if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
            return NotImplemented
        data = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        return _tensor, (data, value.dtype, value.shape, value.device.type)


def _tensor(data: Any, dtype: torch.dtype, shape: torch.Size, device: str) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape).to(device)


def _pickled(value: Any) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:  # an object's own __getstate__ may raise anything
        raise UnsupportedScript(f"A batch can't be sent to another process ({error})", "Make it picklable") from error
    return file.getvalue()
