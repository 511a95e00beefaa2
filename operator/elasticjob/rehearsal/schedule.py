"""Decides how many steps each run takes, and when the changes come.

A script that is restarted can resume only once it has saved. So its changes wait for its checkpoints, unless the
library or an adapter saves the state for it.
"""

from collections.abc import Sequence

USUAL_STEPS = 60
BEFORE_THE_LOSS = 4  # steps between the killed node and the loss of all, which need no checkpoint of their own
_STRETCH = 8  # steps between two changes
_AFTER_A_SAVE = 2  # so that the checkpoint is whole, and there are steps to repeat
_STRETCHES = 4
_STEPS_IN_CHANGES = 20  # training goes on while a change is prepared


def is_enough(steps: int, saved_after: Sequence[int], is_saved_for_it: bool) -> bool:
    """Whether an undisturbed run of that many steps has room for all the changes."""
    if is_saved_for_it:
        return steps >= USUAL_STEPS
    return bool(saved_after) and steps >= max(USUAL_STEPS, _STRETCHES * _after_first(saved_after) + _STEPS_IN_CHANGES)


def stretches(steps: int, saved_after: Sequence[int], is_saved_for_it: bool) -> tuple[int, int]:
    """Returns how many steps to take before the first change, and before each later one, in a run of that length."""
    short = max(_AFTER_A_SAVE, min(_STRETCH, steps // (2 * _STRETCHES)))
    if is_saved_for_it or not saved_after:
        return short, short
    long = max(short, _after_first(saved_after))
    return long, long if _STRETCHES * long <= steps else short


def _after_first(saved_after: Sequence[int]) -> int:
    return saved_after[0] + _AFTER_A_SAVE
