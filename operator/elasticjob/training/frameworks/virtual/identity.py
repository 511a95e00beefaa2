"""Shows the script and its framework a virtual rank's number, and the full size."""

import os
import sys
import threading
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from traceback import walk_stack
from typing import Any

import torch.distributed as dist

from elasticjob.training.frameworks.patches import replaced_in_class
from elasticjob.training.groups.threads import undoing

_SHARDING = ("torch.distributed.fsdp", "torch.distributed.tensor", "torch.distributed._", "torch.distributed.device_")
_MISSING = object()


@contextmanager
def showing(rank: int, size: int) -> Iterator[None]:
    """Changes what torch, the environment and accelerate answer inside the block. The local rank stays the device's."""
    thread, procs = threading.get_ident(), int(os.environ["LOCAL_WORLD_SIZE"])

    def answering(method: Any, answer: int) -> Any:
        def ask(group: Any) -> int:
            is_shown = threading.get_ident() == thread and group is dist.group.WORLD and not is_for_sharding()
            return answer if is_shown else int(method(group))

        return ask

    group = dist.ProcessGroup
    variables = {"RANK": rank, "WORLD_SIZE": size, "GROUP_RANK": rank // procs, "GROUP_WORLD_SIZE": size // procs}
    with ExitStack() as stack:
        stack.enter_context(
            replaced_in_class(group, rank=answering(group.rank, rank), size=answering(group.size, size))
        )
        # Not through `os.environ` itself, where the checks answer a script's questions.
        encoded = {name.encode(): b"%d" % value for name, value in variables.items()}
        stack.enter_context(swapping(os.environb, encoded))
        stack.enter_context(in_accelerate(process_index=rank, num_processes=size))
        yield


@contextmanager
def in_accelerate(**values: Any) -> Iterator[None]:
    """Changes both of accelerate's states inside the block, since any `AcceleratorState()` copies one to the other."""
    with ExitStack() as stack:
        for name in ("PartialState", "AcceleratorState") if "accelerate.state" in sys.modules else ():
            if shared := getattr(sys.modules["accelerate.state"], name)._shared_state:
                stack.enter_context(swapping(shared, dict(values)))
        yield


@contextmanager
def swapping(space: MutableMapping[Any, Any], own: dict[Any, Any]) -> Iterator[None]:
    """Puts those values into the namespace inside the block. What they have become by its end goes back into `own`."""
    before = {name: space.get(name, _MISSING) for name in own}

    def swap_back() -> None:
        for name, value in before.items():
            own[name] = space.pop(name, own[name]) if value is _MISSING else space.get(name, own[name])
            if value is not _MISSING:
                space[name] = value

    space.update(own)
    with undoing(swap_back):
        yield


def is_for_sharding() -> bool:
    """Whether FSDP or DTensor makes the current call. Those work with the real ranks."""
    for frame, _ in walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_SHARDING):
            return True
        if not module.startswith(("torch.distributed", "elasticjob", "contextlib")):
            break
    return False
