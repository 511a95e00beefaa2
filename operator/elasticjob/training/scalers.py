"""Clears what a GradScaler keeps between `scale()` and `update()`, which its `state_dict` leaves out.

After a step that was interrupted there, the scaler would treat the next step's gradients as already unscaled.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.amp import GradScaler

_used: weakref.WeakSet[GradScaler] = weakref.WeakSet()


@contextmanager
def watching() -> Iterator[None]:
    """Records every GradScaler that is used inside the block, whether or not it is in the State."""
    scale: Any = GradScaler.scale

    def note_and_scale(scaler: GradScaler, outputs: Any) -> Any:
        _used.add(scaler)
        return scale(scaler, outputs)

    GradScaler.scale = note_and_scale  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        GradScaler.scale = scale  # type: ignore[method-assign]


def outside(objects: Iterable[Any]) -> list[GradScaler]:
    """Returns the enabled scalers in use that are not among `objects`. A new rank would not get their scale."""
    known = set(map(id, objects))
    return [scaler for scaler in _used if id(scaler) not in known and scaler.is_enabled()]


def forget_step(optimizers: Iterable[Any]) -> None:
    """Clears what an interrupted step has left in the scalers and the optimizers."""
    for scaler in _used:
        getattr(scaler, "_per_optimizer_states", {}).clear()
    for optimizer in optimizers:
        for name in ("grad_scale", "found_inf"):  # a fused optimizer is given these for the length of its step
            vars(optimizer).pop(name, None)
