"""Looks at who has called the present function."""

import sys
from traceback import walk_stack


def called_by(modules: tuple[str, ...]) -> bool:
    """Whether any caller's module has a name that begins with one of these."""
    return any(str(frame.f_globals.get("__name__")).startswith(modules) for frame, _ in walk_stack(sys._getframe()))


def is_making_room_for_a_checkpoint() -> bool:
    """`torch.distributed.checkpoint` has an optimizer take an empty step, to get a state that it can load into."""
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in walk_stack(sys._getframe()))
