"""Detects a script whose ranks divide some work while they load, such as preparing the data.

Below the full size, the missing ranks' parts would never be done. There are two signs of such a script: it calls a
barrier itself, or it writes a file that has its rank in the name.
"""

import functools
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_stack
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from elasticjob.training import callers
from elasticjob.training.errors import NeedsFullSize
from elasticjob.training.frameworks.patches import do_nothing, replaced, replaced_open

_WAITS = ("barrier", "monitored_barrier", "wait_for_everyone", "wait_and_check")
_LOGS = (".log", ".out", ".err")


@contextmanager
def refusing_shared_work(rank: int, exit_with: Callable[[BaseException], None] = do_nothing) -> Iterator[None]:
    """Raises `NeedsFullSize` if the script calls a barrier or writes a file that is named after its rank."""
    own_number = re.compile(rf"(?<![0-9.])0*{rank}(?!\.?[0-9])")

    def refuse(message: str) -> NoReturn:
        exit_with(error := NeedsFullSize(message))
        raise error

    def checking_barrier(barrier: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(barrier)
        def wait_and_check(*arguments: Any, **keywords: Any) -> Any:
            if (call := callers.script_call()) and call.entry in _WAITS:
                refuse(f"The script's ranks wait for each other's work while they load, at {call.place}.")
            return barrier(*arguments, **keywords)

        return wait_and_check

    def check_name(file: Any, call: callers.Call | None) -> None:
        if not (call and isinstance(file, str | os.PathLike) and (path := Path(file)).suffix not in _LOGS):
            return
        is_own = not callers.is_installed(call.frame.f_globals.get("__name__") or "")
        is_own = is_own or call.frame.f_globals.get("__name__", "").startswith(("numpy", "pandas"))
        if is_own and any(own_number.search(part) for part in (path.stem, path.suffix[1:], path.parent.name)):
            refuse(f"The script's ranks each write a file of their own while they load ({path.name[:80]}).")

    open_file, save = io.open, torch.save

    def check_and_open(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        if ("w" in mode or "x" in mode) and not _is_our_write():
            check_name(file, callers.script_call())
        return open_file(file, mode, *arguments, **keywords)

    def check_and_save(value: Any, f: Any, *arguments: Any, **keywords: Any) -> None:
        check_name(f, callers.script_call())
        save(value, f, *arguments, **keywords)

    with (
        replaced(dist, **{name: checking_barrier(getattr(dist, name)) for name in _WAITS[:2]}),
        replaced_open(check_and_open),
        replaced(torch, save=check_and_save),
    ):
        yield


def _is_our_write() -> bool:
    """Whether elasticjob itself opens the file, as when it reports an error to the agent."""
    packages = ((frame.f_globals.get("__name__") or "").partition(".")[0] for frame, _ in walk_stack(sys._getframe(2)))
    return next((package for package in packages if package not in sys.stdlib_module_names), "") == "elasticjob"
