"""This process's copy of the state."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from elasticjob.training.model_state import sharding

Tree = dict[str, Any]


class Replica:
    """The parts of a `State`, with their step and how far they can be trusted. It is hidden from the script."""

    def __init__(self) -> None:
        self.parts: dict[str, Any] = {}
        self.step = 0
        self.round: int | None = None  # the latest in which this was the job's state; None while it is only new
        self.dirty = False  # partly changed, by a step or by a hand-over
        self.sampling: dict[str, int] | None = None  # the Sampler's settings, which give `step` its meaning
        self.total: int | None = None
        self.on_commit: Callable[[], None] | None = None  # set while the script's function runs
        self.interrupt_if_due: Callable[[], None] = lambda: None
        self._objects: set[str] = set()
        self._committed_values: dict[str, Any] = {}
        self._buffers: list[tuple[dict[str, Any], str]] = []  # by owner, because a module may assign a new one
        self._committed_buffers: list[Tensor] = []

    @property
    def holds(self) -> bool:
        """Whether this rank is a holder: it has the job's state, whole, as of some commit."""
        return self.round is not None and not self.dirty

    def put(self, name: str, part: Any) -> None:
        """Adds or replaces a part."""
        is_object = hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
        if self.on_commit and (is_object or name in self._objects):
            raise TypeError(f"state.{name} must be set before training begins: a rank that joins later would lack it")
        sharding.refuse(name, part)
        self.parts[name] = part
        self._objects = self._objects | {name} if is_object else self._objects - {name}

    def modules(self) -> list[nn.Module]:
        return [part for part in self.parts.values() if isinstance(part, nn.Module)]

    def optimized_parameters(self) -> Iterator[Tensor]:
        for part in self.parts.values():
            for group in getattr(part, "param_groups", ()):
                yield from group["params"]

    def export(self) -> Tree:
        """The whole state as a tree. Its tensors are the live ones, not copies."""
        return {
            "step": self.step,
            "sampling": self.sampling,
            "objects": {name: self.parts[name].state_dict() for name in sorted(self._objects)},
            "values": {name: part for name, part in self.parts.items() if name not in self._objects},
        }

    def check_fit(self, tree: Tree, source: str) -> None:
        """Raises if that tree comes from a script with other parts or other sampling, which would train wrongly."""
        if tree["sampling"] != self.sampling and tree["step"]:
            ours, theirs = (_describe(sampling) for sampling in (self.sampling, tree["sampling"]))
            raise ValueError(
                f"The script has {ours}, but {source} took its {tree['step']} steps with {theirs}. Samples would be "
                "repeated or skipped. Restore those settings, or start afresh in another checkpoint_dir."
            )
        if tree["objects"].keys() != self._objects:
            raise ValueError(f"The State has {sorted(self._objects)}, but {source} has {sorted(tree['objects'])}.")

    def restore(self, tree: Tree) -> None:
        """Loads a tree into the parts. The replica is dirty until `begin`."""
        self.dirty = True
        for name, state_dict in tree["objects"].items():
            self.parts[name].load_state_dict(state_dict)
        for name, value in tree["values"].items():
            own = self.parts.get(name)
            if isinstance(own, Tensor) and isinstance(value, Tensor) and _is_like(own, value):
                with torch.no_grad():  # not by detach(), which gives a sparse tensor's copy that shares nothing
                    own.copy_(value)  # an optimizer may refer to it
            else:
                self.parts[name] = value
        self.step = tree["step"]

    def begin(self, number: int) -> None:
        """Makes this the job's state, in the round with that number."""
        owners = [module._buffers for root in self.modules() for module in root.modules()]
        self._buffers = [(owner, name) for owner in owners for name, buffer in owner.items() if buffer is not None]
        self.round, self._committed_buffers = number, []
        self.mark_committed()

    def mark_committed(self) -> None:
        """Marks the replica whole, and copies what a step may change before its optimizer: plain values and buffers."""
        self._committed_values = copy.deepcopy(self._plain_values())
        if self._buffers:
            live = [owner[name].detach() for owner, name in self._buffers]
            if len(live) == len(self._committed_buffers) and all(map(_is_like, live, self._committed_buffers)):
                torch._foreach_copy_(self._committed_buffers, live)
            else:
                self._committed_buffers = [buffer.clone() for buffer in live]
        self.dirty = False

    def roll_back(self) -> None:
        """Undoes a step that did not reach its optimizer."""
        for parameter in (*self.optimized_parameters(), *(p for module in self.modules() for p in module.parameters())):
            parameter.grad = None
        if not self.holds:
            return
        for name in self._plain_values().keys() - self._committed_values.keys():
            del self.parts[name]
        self.parts |= copy.deepcopy(self._committed_values)
        # Besides batch statistics, this mends what an aborted NCCL broadcast has scribbled on.
        for (owner, name), committed in zip(self._buffers, self._committed_buffers, strict=True):
            if _is_like(owner[name], committed):
                owner[name].detach().copy_(committed)
            else:
                owner[name] = committed.clone()

    def _plain_values(self) -> dict[str, Any]:
        return {n: part for n, part in self.parts.items() if n not in self._objects and not isinstance(part, Tensor)}


def _is_like(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype


def _describe(sampling: dict[str, int] | None) -> str:
    return f"Sampler({', '.join(f'{name}={value}' for name, value in sampling.items())})" if sampling else "no Sampler"
