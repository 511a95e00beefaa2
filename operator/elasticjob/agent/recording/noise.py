"""Adds noise to the gradients of a control run, to measure how far rounding can move the script's weights."""

import sys
from collections.abc import Callable
from typing import Any

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def add_to_step(
    step: int, size: Callable[[], float], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Arguments:
    """Scales each gradient of an `Optimizer.step` call by a random factor within `size()` of 1.

    Returns the arguments to make the call with, because a closure computes the gradients only within the step.
    """
    optimizer, *rest = arguments
    closure = rest[0] if rest else keywords.get("closure")

    def noisy_closure() -> Any:
        loss = closure() if closure else None
        _add(optimizer, step, size())
        return loss

    if not callable(closure):
        _add(optimizer, step, size())
        return arguments, keywords
    if rest:
        return (optimizer, noisy_closure, *rest[1:]), keywords
    return arguments, keywords | {"closure": noisy_closure}


def _add(optimizer: Any, step: int, size: float) -> None:
    """Multiplies the gradients by noise. It is the same on all ranks, and leaves the script's RNG state alone."""
    torch = sys.modules["torch"]
    gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
    with torch.no_grad():
        for number, gradient in enumerate(gradients):
            if gradient is not None and not gradient.is_sparse:
                local = gradient.to_local() if hasattr(gradient, "to_local") else gradient
                generator = torch.Generator(local.device).manual_seed(step * len(gradients) + number)
                factors = torch.empty(local.shape, device=local.device)
                local.mul_(factors.uniform_(1 - size, 1 + size, generator=generator))
