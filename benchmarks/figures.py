"""Decides which of a run's figures fail it. Lower is better for every figure."""

import re
from typing import NamedTuple

# How far above its accepted value a ratio may be, as a share of that value.
NARROW = 0.05  # for what hardly varies: steps taken side by side, goodput, a rank's memory and requests
USUAL = 0.25
WIDE = 0.5  # for stalls and other short times


class Figure(NamedTuple):
    value: float
    margin: float | None  # None for a count of things that went wrong


def failures(figures: dict[str, Figure], accepted: dict[str, float]) -> list[str]:
    """Returns a sentence for each count that is not zero, and each ratio that is worse than accepted beyond noise."""
    found = []
    for name, (value, margin) in figures.items():
        if margin is None and value != 0:
            found.append(f"{name} is {value}, and must be 0.")
        elif margin is not None and name in accepted and not value <= accepted[name] * (1 + margin):  # NaN fails too
            found.append(f"{name} is {value:.4g}, more than {margin:.0%} above the accepted {accepted[name]:.4g}.")
    return found


def name_of(*parts: object) -> str:
    """Returns a figure's name, such as `resizes/scale-down/library`."""
    return "/".join("-".join(re.findall(r"\w+", str(part).lower())) for part in parts)
