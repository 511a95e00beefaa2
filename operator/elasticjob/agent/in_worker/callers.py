"""Inspects the call stack, to find out who has called the current function."""

import sys
from traceback import walk_stack


def called_by(modules: tuple[str, ...]) -> bool:
    """Whether any caller's module has a name that begins with one of these."""
    return any(str(frame.f_globals.get("__name__")).startswith(modules) for frame, _ in walk_stack(sys._getframe()))


def is_making_room_for_a_checkpoint() -> bool:
    """Whether the caller is the dummy step by which `torch.distributed.checkpoint` initializes optimizer state."""
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in walk_stack(sys._getframe()))
