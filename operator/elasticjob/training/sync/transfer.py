"""Broadcasts a replica, tensor by tensor, straight into the tensors that the receivers have already.

Point-to-point sends are quicker for a small state, but gloo has none for CUDA tensors, and the donor would have to
repeat the state for each new rank.
"""

import pickle
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elasticjob.training.groups import messages, threads
from elasticjob.training.model_state import trees, unpickling
from elasticjob.training.model_state.replica import Replica, Tree
from elasticjob.training.model_state.slots import SMALL, Slot, allocate

_CHUNK = 32 << 20
_SMALL_TOGETHER = 256  # in one broadcast, because each costs a round trip
_IN_FLIGHT = 2


def send(replica: Replica, leave_out: Iterable[Tensor] = ()) -> None:
    """Broadcasts an outline of the state from the donor, and then its tensors, except those in `leave_out`."""
    slots: dict[Hashable, Slot] = {}
    tensors: list[Tensor] = []

    def slot_for(_: trees.Path, tensor: Tensor) -> Slot | Tensor:
        if tensor.is_sparse:
            return tensor.cpu()
        if (key := trees.identity(tensor)) not in slots:
            slots[key] = Slot.of(len(tensors), tensor)
            tensors.append(tensor.detach())
        return slots[key]

    def pack(bundle: list[Slot]) -> Tensor:
        pieces = [_as_bytes(tensors[slot.index].contiguous()) for slot in bundle]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    outline = trees.replace(replica.export(), Tensor, slot_for)
    known = set(map(trees.identity, leave_out))
    bundles = _bundles(slot for key, slot in slots.items() if key not in known)
    messages.broadcast(pickle.dumps((outline, bundles)), dist.get_rank())
    _broadcast(map(pack, bundles), dist.get_rank())


def receive(replica: Replica, donor: int) -> None:
    """Receives the donor's state into the replica, and leaves that dirty."""
    outline, bundles = unpickling.loads(messages.broadcast(b"", donor))
    replica.check_fit(outline, f"rank {donor}")
    targets = _targets(replica, outline, {slot.index for bundle in bundles for slot in bundle})
    tree = trees.replace(outline, Slot, lambda _, slot: targets[slot.index])
    replica.begin_change()
    direct: list[Tensor] = []
    for bundle in bundles:
        first = targets[bundle[0].index]
        if len(bundle) == 1 and first.is_contiguous():
            direct.append(_as_bytes(first))
            continue
        sizes = [slot.nbytes for slot in bundle]
        staging = first.new_empty(sum(sizes), dtype=torch.uint8)
        _broadcast([*direct, staging], donor)
        direct.clear()
        for slot, piece in zip(bundle, staging.split(sizes), strict=True):
            targets[slot.index].copy_(piece.view(slot.dtype).view(slot.shape))
    _broadcast(direct, donor)
    replica.restore(tree)


def relay(replica: Replica, donor: int) -> None:
    """Receives the broadcast into scratch memory on a rank that is up to date, since every rank must take part."""
    _, bundles = unpickling.loads(messages.broadcast(b"", donor))
    devices = trees.devices(trees.tensors(replica.export()).values())
    scratch = {
        kind: torch.empty(_CHUNK, dtype=torch.uint8, device=devices.get(kind, kind))
        for kind in {bundle[0].device for bundle in bundles}
    }
    for bundle in bundles:
        size = sum(slot.nbytes for slot in bundle)
        for start in range(0, size, _CHUNK):
            dist.broadcast(scratch[bundle[0].device][: size - start], donor)


def _targets(replica: Replica, outline: Tree, coming: set[int]) -> dict[int, Tensor]:
    """Returns the tensor to receive each slot into: the replica's own if it fits, and otherwise a new one."""
    own, slots = trees.tensors(replica.export()), trees.leaves(outline, Slot)
    targets: dict[int, Tensor] = {}
    taken: set[Hashable] = set()
    for path, slot in slots.items():
        tensor = own.get(path)
        if (
            slot.index not in targets
            and tensor is not None
            and slot.suits(tensor)
            and trees.identity(tensor) not in taken
        ):
            targets[slot.index] = tensor.detach()
            taken.add(trees.identity(tensor))
    missing = {slot.index: slot for slot in slots.values() if slot.index not in targets}
    if any(slot.nbytes and index not in coming for index, slot in missing.items()):
        raise RuntimeError(
            "The state that was sent lacks a tensor that this rank needs. Do all ranks build the same State?"
        )
    return targets | allocate(missing.values(), trees.devices(own.values()))


def _bundles(slots: Iterable[Slot]) -> list[list[Slot]]:
    """Groups tensors for sending. Small ones go with others of their type and device, which keeps each aligned."""
    small: dict[Hashable, list[Slot]] = {}
    large = []
    for slot in slots:
        if slot.nbytes >= SMALL:
            large.append([slot])
        elif slot.nbytes:
            small.setdefault((slot.device, slot.dtype), []).append(slot)
    step = _SMALL_TOGETHER
    return [alike[start : start + step] for alike in small.values() for start in range(0, len(alike), step)] + large


def _broadcast(bundles: Iterable[Tensor], donor: int) -> None:
    """Broadcasts these in chunks. The next chunk is always on its way, so that the network does not idle."""
    transfers: deque[Any] = deque()
    for chunk in _chunks(bundles):
        transfers.append(dist.broadcast(chunk, donor, async_op=True))
        if len(transfers) > _IN_FLIGHT:
            threads.wait(transfers.popleft())
    for transfer in transfers:
        threads.wait(transfer)


def _chunks(bundles: Iterable[Tensor]) -> Iterator[Tensor]:
    for bundle in bundles:
        for start in range(0, len(bundle), _CHUNK):
            yield bundle[start : start + _CHUNK]


def _as_bytes(dense: Tensor) -> Tensor:
    """Returns a view of the tensor as bytes, which every backend can send."""
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)
