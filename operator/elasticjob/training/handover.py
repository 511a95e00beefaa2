"""Gives every rank of a new round the same state."""

import logging
import pickle
from collections.abc import Hashable
from dataclasses import asdict, dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from elasticjob.training import messages, trees
from elasticjob.training.checkpoints import Checkpoints
from elasticjob.training.election import Choice, Offer, elect
from elasticjob.training.errors import StateLost
from elasticjob.training.replica import Replica

log = logging.getLogger(__name__)

_CHUNK = 32 << 20


@dataclass(frozen=True)
class Resumption:
    steps_lost: int
    idle_for: float | None  # from the job's last commit until this began; None if no rank remembers one


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor in the outline that is sent first."""

    index: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str


def synchronize(
    replica: Replica, checkpoints: Checkpoints | None, reported_step: int, idle_for: float | None
) -> Resumption:
    """A rank that receives is left dirty: on a GPU, the caller has yet to learn whether all of it arrived."""
    rank = dist.get_rank()
    newest = checkpoints.newest_step() if checkpoints and rank == 0 else None
    own = Offer(replica.step, replica.round, replica.dirty, idle_for, newest)
    offers = [Offer(**fields) for fields in messages.gather(asdict(own))]
    choice = elect(offers, reported_step)

    loaded = False
    if choice.try_checkpoint:
        outcome = _load(replica, checkpoints, offers, choice) if rank == 0 else False
        loaded = messages.gather(outcome)[0]
    donor = 0 if loaded else choice.donor
    assert donor is not None
    standing = None if loaded else offers[donor].standing
    lacking = {other for other, offer in enumerate(offers) if standing is None or offer.standing != standing} - {donor}
    if rank == donor and lacking:
        _send(replica)
    elif lacking:
        _receive(replica, donor, keep=rank in lacking)
    idle = [offer.idle_for for offer in offers if offer.idle_for is not None]
    return Resumption(max(0, choice.reached - replica.step), min(idle, default=None))


def _load(replica: Replica, checkpoints: Checkpoints | None, offers: list[Offer], choice: Choice) -> bool:
    held = None if choice.donor is None else offers[choice.donor].standing
    if checkpoints and (found := checkpoints.load(after=held[1] if held else -1)):
        path, tree = found
        replica.check_fit(tree, str(path))
        replica.restore(tree)
        log.warning("Resuming from %s; %d steps were lost.", path, max(0, choice.reached - replica.step))
        return True
    if choice.donor is None:
        remedy = (
            "Its checkpoint_dir is empty: all nodes must share it." if checkpoints else "Give State a checkpoint_dir."
        )
        raise StateLost(f"The job had reached step {choice.reached}, and no rank holds its state any more. {remedy}")
    return False


def _send(replica: Replica) -> None:
    slots: dict[Hashable, tuple[_Slot, Tensor]] = {}

    def slot_for(_: trees.Path, tensor: Tensor) -> _Slot | Tensor:
        if tensor.is_sparse:
            return tensor.cpu()
        slot = _Slot(len(slots), tuple(tensor.shape), tensor.dtype, tensor.device.type)
        return slots.setdefault(trees.identity(tensor), (slot, tensor))[0]

    outline = trees.replace(replica.export(), Tensor, slot_for)
    messages.broadcast(pickle.dumps((outline, [slot for slot, _ in slots.values()])), dist.get_rank())
    for _, tensor in slots.values():
        for chunk in _chunks(tensor.detach().contiguous()):
            dist.broadcast(chunk, dist.get_rank())


def _receive(replica: Replica, donor: int, keep: bool) -> None:
    """Straight into the tensors that the replica has already, so that there is never a second copy."""
    outline, slots = pickle.loads(messages.broadcast(b"", donor))
    own = trees.tensors(replica.export())
    # The script may never have set the current GPU, so the replica's tensors say which one it uses.
    devices = {tensor.device.type: tensor.device for tensor in own.values()}
    if not keep:
        _pass_on(slots, devices, donor)
        return
    replica.check_fit(outline, f"rank {donor}")
    targets: dict[int, Tensor] = {}
    taken: set[Hashable] = set()

    def target_for(path: trees.Path, slot: _Slot) -> Tensor:
        if slot.index not in targets:
            tensor = own.get(path)
            if tensor is None or not _suits(tensor, slot) or trees.identity(tensor) in taken:
                tensor = torch.empty(slot.shape, dtype=slot.dtype, device=devices.get(slot.device, slot.device))
            targets[slot.index] = tensor.detach()
            taken.add(trees.identity(tensor))
        return targets[slot.index]

    tree = trees.replace(outline, _Slot, target_for)
    replica.dirty = True
    for slot in slots:
        target = targets[slot.index]
        dense = target.contiguous()
        for chunk in _chunks(dense):
            dist.broadcast(chunk, donor)
        if dense is not target:
            target.copy_(dense)
    replica.restore(tree)


def _pass_on(slots: list[_Slot], devices: dict[str, torch.device], donor: int) -> None:
    """A rank that is up to date relays the broadcast, and keeps its own state out of harm's way."""
    scratch: dict[str, Tensor] = {}
    for slot in slots:
        if slot.device not in scratch:
            scratch[slot.device] = torch.empty(_CHUNK, dtype=torch.uint8, device=devices.get(slot.device, slot.device))
        size = torch.Size(slot.shape).numel() * slot.dtype.itemsize
        for start in range(0, size, _CHUNK):
            dist.broadcast(scratch[slot.device][: size - start], donor)


def _suits(tensor: Tensor, slot: _Slot) -> bool:
    return not tensor.is_sparse and (tensor.shape, tensor.dtype, tensor.device.type) == (
        slot.shape,
        slot.dtype,
        slot.device,
    )


def _chunks(dense: Tensor) -> tuple[Tensor, ...]:
    """As bytes, which every backend can send."""
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).split(_CHUNK) if dense.numel() else ()
