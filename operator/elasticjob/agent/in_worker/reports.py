"""What a worker tells its agent without the script's help: its steps, its last exception, its stacks.

They pass through files named by one prefix, which works whether the worker was forked or executed.
"""

import atexit
import faulthandler
import mmap
import os
import signal
import sys
from contextlib import suppress
from types import ModuleType

DUMP_SIGNAL = signal.SIGRTMAX - 3  # not one that a script would use

_counter = memoryview(bytearray(8)).cast("Q")


def start(prefix: str) -> None:
    """Sets a worker up to count its steps, to save its last exception, and to dump its stacks on a signal."""
    global _counter
    with suppress(OSError):  # a process that outlives its round
        _counter = _map_counter(prefix)
    faulthandler.register(DUMP_SIGNAL, all_threads=True)
    atexit.register(_save_traceback, prefix)


def count_steps(optimizers: ModuleType) -> None:
    """Counts each step of any optimizer. The argument is the module `torch.optim.optimizer`."""

    def count(*_: object) -> None:
        _counter[0] += 1

    optimizers.register_optimizer_step_post_hook(count)


def _save_traceback(prefix: str) -> None:
    """Saves an uncaught exception. The interpreter keeps it in `sys`, whatever the script did to `sys.excepthook`."""
    if error := getattr(sys, "last_value", None):
        import traceback

        with suppress(OSError), open(f"{prefix}.traceback", "w", errors="replace") as file:
            traceback.print_exception(error, file=file)


def _map_counter(prefix: str) -> memoryview:
    with open(f"{prefix}.steps", "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")


class Reader:
    """The agent's way to read one worker's reports. Making one gives the worker empty files."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        for suffix in ("steps", "traceback"):  # new files, which no leftover process has open
            with suppress(FileNotFoundError):
                os.unlink(f"{prefix}.{suffix}")
        with open(f"{prefix}.steps", "wb") as file:
            file.write(bytes(8))
        self._counter = _map_counter(prefix)

    @property
    def steps(self) -> int:
        return self._counter[0]

    @property
    def traceback(self) -> str:
        with suppress(FileNotFoundError), open(f"{self._prefix}.traceback", errors="replace") as file:
            return file.read()
        return ""
