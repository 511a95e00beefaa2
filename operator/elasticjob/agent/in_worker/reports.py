"""What a worker tells its agent without the script's help: its steps, its end, its exception, its stacks.

They pass through files named by one prefix, which works whether the worker was forked or executed.
"""

import atexit
import faulthandler
import mmap
import os
import signal
import sys
import threading
from contextlib import suppress
from types import ModuleType
from typing import Any

DUMP_SIGNAL = signal.SIGRTMAX - 3  # not one that a script would use

_STEPS, _PAST_TRAINING, _FRAMEWORK = range(3)  # the numbers that a worker shares with its agent
_SIZE = 24
# By the module that has the training loop. The first stands for any other.
_LOOPS = ("", "transformers.trainer", "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")

_shared = memoryview(bytearray(_SIZE)).cast("Q")
_prefix = ""
_first_environment: dict[str, str] = {}


def start(prefix: str) -> None:
    """Sets a worker up to share its numbers, to save its last exception, and to dump its stacks on a signal."""
    global _shared, _prefix, _first_environment
    _prefix, _first_environment = prefix, dict(os.environ)
    with suppress(OSError):  # a process that outlives its round
        _shared = _map(prefix)
    faulthandler.register(DUMP_SIGNAL, all_threads=True)
    atexit.register(_save_error, prefix)
    # This runs before Python waits for other threads and calls `atexit`, either of which can take minutes.
    threading._register_atexit(_note_exit)  # type: ignore[attr-defined]


def count_steps(optimizers: ModuleType) -> None:
    """Counts each step of any optimizer. The argument is the module `torch.optim.optimizer`."""

    def count(*_: object) -> None:
        if not _shared[_STEPS] and _first_environment.get("LOCAL_RANK") == "0":
            _describe_script()
        _shared[_STEPS] += 1

    optimizers.register_optimizer_step_post_hook(count)


def watch_default_group(c10d: Any) -> None:
    """Takes `destroy_process_group()` for the end of training, unless the script then forms another group."""
    update = c10d._update_default_pg

    def update_and_note(group: object) -> None:
        update(group)
        _shared[_PAST_TRAINING] = group is None

    c10d._update_default_pg = update_and_note


def _describe_script() -> None:
    """At its first step: says which framework runs its loop, and what it has imported."""
    import traceback

    from elasticjob.agent.in_worker import imports

    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    _shared[_FRAMEWORK] = max(number for number, loop in enumerate(_LOOPS) if not loop or loop in callers)
    with suppress(OSError), open(f"{_prefix}.imports", "wb") as file:
        file.write(imports.of_this_process(_first_environment).encode())


def _note_exit() -> None:
    if os.getpid() == os.getsid(0) and not hasattr(sys, "last_value"):  # the worker itself, and not a child
        _shared[_PAST_TRAINING] = True


def _save_error(prefix: str) -> None:
    """Saves an uncaught exception. The interpreter keeps it in `sys`, whatever the script did to `sys.excepthook`."""
    if error := getattr(sys, "last_value", None):
        from elasticjob.protocol import causes

        with suppress(OSError), open(f"{prefix}.error", "w", encoding="utf-8", errors="replace") as file:
            file.write(f"{causes.cause_of(error)}\n{causes.traceback_of(error)}")


def _map(prefix: str) -> memoryview:
    with open(f"{prefix}.numbers", "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), _SIZE)).cast("Q")


class Reader:
    """The agent's way to read one worker's reports. Making one gives the worker empty files."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        for suffix in ("numbers", "error", "imports"):  # new files, which no leftover process has open
            with suppress(FileNotFoundError):
                os.unlink(f"{prefix}.{suffix}")
        with open(f"{prefix}.numbers", "wb") as file:
            file.write(bytes(_SIZE))
        self._shared = _map(prefix)

    @property
    def steps(self) -> int:
        return self._shared[_STEPS]

    @property
    def framework(self) -> str:
        """The package whose loop took the first step, if it is one that can be resized in place."""
        return _LOOPS[self._shared[_FRAMEWORK]].partition(".")[0]

    @property
    def imports(self) -> bytes:
        """Its encoded `Imports`. They are empty until it has taken a step."""
        with suppress(FileNotFoundError), open(f"{self._prefix}.imports", "rb") as file:
            return file.read() if self.steps else b""
        return b""

    @property
    def is_past_training(self) -> bool:
        """Whether the script has destroyed its process group, or is exiting."""
        return bool(self._shared[_PAST_TRAINING])

    @property
    def error(self) -> tuple[str, str]:
        """The cause and the traceback of an uncaught exception. Both are empty if there was none."""
        with suppress(FileNotFoundError), open(f"{self._prefix}.error", encoding="utf-8", errors="replace") as file:
            return file.readline().strip(), file.read()
        return "", ""
