"""Follows the values that a script passes to `backward()`, and shares their recent mean with the agent.

It never waits for a GPU. The values stay on their device, and their sum is copied out about once a second.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from elasticjob.agent.in_worker import shared

_SECONDS = 1
_MOST_KEPT = 4096  # a script may call `backward()` for long without any optimizer


class Losses:
    """Averages one process's losses. `has_passed` tells whether the GPU has reached an event."""

    def __init__(self, numbers: "memoryview[float]", has_passed: Callable[[Any], bool]) -> None:
        self._numbers, self._has_passed = numbers, has_passed
        self._kept: list[Any] = []
        self._steps, self._due_at = 0, 0.0
        self._scaled: tuple[int, Any] = 0, None  # the id of a GradScaler's latest result, and what it was given
        self._copying: tuple[Any, Any, int, int] | None = None  # a sum, its event, and its steps and losses

    def watch_scaler(self, module: Any) -> None:
        """Takes a GradScaler's factor out, since each of its changes would show as a jump."""
        scale = module.GradScaler.scale

        @functools.wraps(scale)
        def scale_and_note(scaler: Any, outputs: Any) -> Any:
            scaled, torch = scale(scaler, outputs), sys.modules["torch"]
            if not torch.compiler.is_compiling() and type(outputs) is torch.Tensor and outputs.numel() == 1:
                self._scaled = id(scaled), outputs.detach().clone()
            return scaled

        module.GradScaler.scale = scale_and_note

    def note(self, loss: Any) -> None:
        (scaled, unscaled), self._scaled = self._scaled, (0, None)
        if type(loss) is sys.modules["torch"].Tensor and loss.numel() == 1 and len(self._kept) < _MOST_KEPT:
            self._kept.append(unscaled if id(loss) == scaled else loss.detach().clone())  # it may view a large buffer

    def end_step(self, now: float) -> None:
        self._steps += bool(self._kept) and len(self._kept) < _MOST_KEPT
        if self._kept and self._copying is None and now >= self._due_at:
            kept, steps, self._kept, self._steps = self._kept, self._steps, [], 0
            self._due_at = now + _SECONDS
            with suppress(RuntimeError):  # they may be on several devices
                self._begin_copy(kept, max(1, steps))
        if self._copying and (self._copying[1] is None or self._has_passed(self._copying[1])):
            (total, _, steps, count), self._copying = self._copying, None
            self._numbers[shared.LOSS], self._numbers[shared.LOSSES_A_STEP] = float(total) / steps, count / steps

    def _begin_copy(self, kept: list[Any], steps: int) -> None:
        torch, device = sys.modules["torch"], kept[0].device
        if not (is_on_gpu := device.type == "cuda") and device.type != "cpu":
            return
        if is_on_gpu and torch.cuda.is_current_stream_capturing():
            return
        total = torch.stack([loss.reshape(()) for loss in kept]).real.float().sum().to("cpu", non_blocking=is_on_gpu)
        self._copying = total, torch.cuda.current_stream(device).record_event() if is_on_gpu else None, steps, len(kept)
