"""Defines an update and its wire format: a pickled outline, and then each tensor's bytes."""

import mmap
import pickle
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from elasticjob.training.connection import Connection
from elasticjob.training.model_state import trees
from elasticjob.training.model_state.slots import Slot, new_memory


@dataclass
class Update:
    """One step of one optimizer, for one stripe. Parameters go by their places in `matching.candidates`."""

    step: int  # as committed before it
    optimizer: int
    settings: list[dict[str, Any]]  # of each of the optimizer's groups
    values: dict[int, Tensor]  # of the parameters that are sent for the first time
    moments: dict[int, Any]  # likewise
    gradients: dict[int, Tensor]
    is_whole: bool  # the stripe has now been sent in full


class Packed(NamedTuple):
    """An update that has been copied to the host, so that training can go on."""

    outline: bytes
    buffers: list[mmap.mmap]


class Pool:
    """Reusable host buffers, by size. Each step needs the same sizes again, and new pages cost more than the copy."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def take(self, size: int) -> mmap.mmap:
        return self._free[size].pop() if self._free[size] else new_memory(size)

    def give_back(self, buffers: list[mmap.mmap]) -> None:
        for buffer in buffers:
            self._free[len(buffer)].append(buffer)


def pack(update: Update, pool: Pool) -> Packed:
    buffers: list[mmap.mmap] = []

    def copy(_: trees.Path, tensor: Tensor) -> Slot:
        slot = Slot.of(len(buffers), tensor)
        buffers.append(pool.take(slot.nbytes))
        slot.view(buffers[-1]).copy_(tensor.detach())
        return slot

    return Packed(pickle.dumps(trees.replace(vars(update), Tensor, copy)), buffers)


def send(end: Connection, packed: Packed) -> None:
    end.send(packed.outline)
    for buffer in packed.buffers:
        end.send_bytes(buffer)


def receive(end: Connection, pool: Pool, place: Callable[[Slot, Tensor], Tensor]) -> tuple[Update, list[mmap.mmap]]:
    """Returns the next update, and the buffers that are free once it is applied. Raises `OSError` at the end.

    `place` moves a received tensor to its device.
    """
    reusable = []

    def fill(path: trees.Path, slot: Slot) -> Tensor:
        buffer = pool.take(slot.nbytes)
        end.fill(buffer)
        if path[0] in ("values", "gradients") or slot.device != "cpu":  # the optimizer keeps the others
            reusable.append(buffer)
        return place(slot, slot.view(buffer))

    return Update(**trees.replace(pickle.loads(end.receive()), Slot, fill)), reusable
