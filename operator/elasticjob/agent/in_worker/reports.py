"""Reports a worker's steps, saves, exit, exception and stacks to its agent, with no help from the script.

They pass through files named by one prefix, which works whether the worker was forked or executed.
"""

import atexit
import faulthandler
import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from traceback import walk_stack
from typing import Any, NamedTuple, NoReturn

from elasticjob.agent.in_worker import shared, stack_server
from elasticjob.agent.in_worker.meter import Meter

DUMP_SIGNAL = signal.SIGRTMAX - 3  # not one that a script would use
_UNWIND_SECONDS = 5
_SUFFIXES = ("numbers", "error", "imports", "stacks", "saved", "order", "checkpoint", "notice", "problem", "outputs")

# The modules that hold a framework's training loop. "" stands for any other loop.
_LOOPS = (
    "",
    "transformers.trainer",
    "lightning.pytorch.loops.training_epoch_loop",
    "pytorch_lightning.loops.training_epoch_loop",
)

_shared = memoryview(bytearray(shared.SIZE)).cast("d")
_prefix = ""
_first_environment: dict[str, str] = {}
_preloaded: set[str] = set()  # the modules that the process began with
_stopped_by: BaseException | None = None


def start(prefix: str, after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
    """Sets a worker up to share its numbers, to save its last exception, and to give its stacks."""
    global _shared, _prefix, _first_environment
    _prefix, _first_environment = prefix, dict(os.environ)
    _preloaded.update(sys.modules)
    with suppress(OSError):  # a process that outlives its round
        _shared = shared.mapped(prefix)
        stack_server.start(prefix)
    faulthandler.register(DUMP_SIGNAL, all_threads=True)
    atexit.register(_save_error, prefix)
    # This runs before Python waits for other threads and calls `atexit`, either of which can take minutes.
    threading._register_atexit(_note_exit)  # type: ignore[attr-defined]
    meter = Meter(_shared, _describe_script)
    after_import("torch.optim.optimizer", meter.watch_optimizers)
    after_import("torch.distributed", _optional(meter.watch_collectives))
    after_import("torch.autograd", _optional(meter.watch_backward))
    after_import("torch.amp.grad_scaler", _optional(meter.losses.watch_scaler))
    after_import("torch.utils.data.dataloader", _optional(meter.watch_loaders))
    after_import("torch.distributed.fsdp", _optional(meter.watch_fsdp))
    after_import("elasticjob.training.data.sampler", meter.watch_sampler)
    after_import("elasticjob.training.data.stream", meter.watch_stream)
    after_import("torch.distributed.distributed_c10d", _watch_default_group)
    after_import("torch", lambda _: _watch_saves(after_import))


def _optional(watch: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps the installer of a hook that only measures, so that a torch which lacks a name for it still trains."""

    def try_to_watch(module: Any) -> None:
        try:
            watch(module)
        except AttributeError as error:
            print(f"elasticjob: A part of each step can't be timed: {error}", file=sys.stderr)

    return try_to_watch


def _watch_saves(after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
    """Has each save checked. The `own_loop` guard needs an order, which a worker started before its round lacks."""
    from elasticjob.agent.in_worker import checkpoint_calls, finite

    (check := finite.FiniteCheck(exit_with)).watch_optimizers()
    after_import("torch.amp.grad_scaler", check.watch_scalers)
    listener = checkpoint_calls.Listener(check.before_save)
    with suppress(OSError), open(f"{_prefix}.order", "rb") as file:
        from elasticjob.agent.in_worker import own_loop
        from elasticjob.protocol import records

        order = records.decode(records.Round, file.read())
        listener = own_loop.Guard(order, _prefix, _shared, _stop, check.before_save)
    listener.watch(after_import)


def _stop(error: BaseException) -> NoReturn:
    """Raises the error, and makes it the cause of this process's end even if the script catches it."""
    global _stopped_by
    if _stopped_by is None:
        _stopped_by = error
        _write_error(_prefix, error)
        timer = threading.Timer(_UNWIND_SECONDS, _exit_if_stopped)
        timer.daemon = True
        timer.start()
    raise error


def exit_with(error: BaseException) -> NoReturn:
    """Ends this process at once, with the error as its cause. None of the script's handlers runs."""
    _write_error(_prefix, error)
    with suppress(Exception):
        sys.stdout.flush()
        print(f"elasticjob: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(1)


def _exit_if_stopped() -> None:
    if _stopped_by is not None:
        with suppress(Exception):
            if getattr(sys, "last_value", None) is not _stopped_by:
                sys.__excepthook__(type(_stopped_by), _stopped_by, _stopped_by.__traceback__)
            sys.stdout.flush()
        os._exit(1)


def _watch_default_group(c10d: Any) -> None:
    """Records whether the default process group spans nodes, and whether it has been destroyed.

    `destroy_process_group()` counts as the end of training, unless the script then forms another group.
    """
    update = c10d._update_default_pg

    def update_and_note(group: Any) -> None:
        update(group)
        _shared[shared.PAST_TRAINING] = group is None
        with suppress(Exception):
            if group is not None and group.size() > int(_first_environment["LOCAL_WORLD_SIZE"]):
                _shared[shared.HAS_GROUP] = True

    c10d._update_default_pg = update_and_note


def _describe_script() -> None:
    """Records which framework runs the loop, and what the script has imported. It is called at the first step."""
    if _first_environment.get("LOCAL_RANK") != "0":
        return
    from elasticjob.agent.in_worker import imports

    modules = {frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe())}
    _shared[shared.FRAMEWORK] = max(number for number, loop in enumerate(_LOOPS) if not loop or loop in modules)
    if "elasticjob.training.session" in modules:
        return  # it is never restarted, and listing its imports would delay the step for all ranks
    with suppress(OSError), open(f"{_prefix}.imports", "wb") as file:
        file.write(imports.of_this_process(_first_environment, _preloaded).encode())


def _note_exit() -> None:
    if os.getpid() == os.getsid(0) and not hasattr(sys, "last_value"):  # the worker itself, and not a child
        _shared[shared.PAST_TRAINING] = True


def _save_error(prefix: str) -> None:
    """Saves an uncaught exception. The interpreter keeps it in `sys`, whatever the script did to `sys.excepthook`."""
    if error := _stopped_by or getattr(sys, "last_value", None):
        _write_error(prefix, error)
    _exit_if_stopped()


def _write_error(prefix: str, error: BaseException) -> None:
    from elasticjob.protocol import causes

    with suppress(OSError), open(f"{prefix}.error", "w", encoding="utf-8", errors="replace") as file:
        file.write(f"{causes.cause_of(error)}\n{causes.traceback_of(error)}")


class StepTimes(NamedTuple):
    """One optimizer step, from the end of the one before. Times are in seconds."""

    ended_at: float  # on the monotonic clock, which all of a machine's processes share
    seconds: float
    waiting: float
    loading: float
    samples: float
    batch: float = 0  # its share of the global batch


class ReportReader:
    """Reads one worker's reports, in the agent.

    Creating one resets the worker's files, and writes its encoded order.
    """

    def __init__(self, prefix: str, order: bytes = b"") -> None:
        self.prefix = prefix
        for suffix in _SUFFIXES:  # a stale process may hold them
            with suppress(FileNotFoundError):
                os.unlink(f"{prefix}.{suffix}")
        if order:
            with open(f"{prefix}.order", "wb") as file:
                file.write(order)
        with open(f"{prefix}.numbers", "wb") as file:
            file.write(bytes(shared.SIZE))
        self._shared = shared.mapped(prefix)

    @property
    def steps(self) -> int:
        return int(self._shared[shared.STEPS])

    @property
    def resumed_from(self) -> int | None:
        """The step that the worker's optimizers had reached before its first step, or None if that is unknown."""
        count = self._shared[shared.RESUMED_FROM]
        return int(count) if math.isfinite(count) else None

    @property
    def batches(self) -> int:
        return int(self._shared[shared.BATCHES])

    def loss(self, accumulation: int | None = None) -> float | None:
        """Returns the loss of the worker's latest steps, or None unless it is known and finite.

        With a framework's `accumulation` it is that of one rank, although the worker may do the work of several.
        """
        total, count = self._shared[shared.LOSS], self._shared[shared.LOSSES_A_STEP]
        if not (count and math.isfinite(total)):
            return None
        return float(f"{total * accumulation / count if accumulation else total:.5g}")

    def steps_between(self, start: int, end: int) -> list[StepTimes]:
        """Returns the steps from `start` up to `end`, as far as the ring buffer still has them."""
        places = map(shared.place_of, range(max(start, end - shared.KEPT_STEPS // 2), end))  # the worker keeps writing
        return [StepTimes(*self._shared[place : place + shared.STEP_FIELDS]) for place in places]

    @property
    def framework(self) -> str:
        """The package whose loop took the first step, if it is one that can be resized in place."""
        return _LOOPS[int(self._shared[shared.FRAMEWORK])].partition(".")[0]

    @property
    def imports(self) -> bytes:
        """The worker's encoded `Imports`, or b"" until it has taken a step."""
        with suppress(FileNotFoundError), open(f"{self.prefix}.imports", "rb") as file:
            return file.read() if self.steps else b""
        return b""

    def read(self, suffix: str) -> bytes:
        """Returns what the worker has reported through `training/storage/reports.py`, or b""."""
        with suppress(FileNotFoundError), open(f"{self.prefix}.{suffix}", "rb") as file:
            return file.read()
        return b""

    def saved(self, exit_code: int | None, signalled: bool) -> bytes:
        """Returns the worker's encoded `Saved` record, or b"" until a save is known to be complete."""
        counts_from = self._shared[shared.SAVE_COUNTS_FROM]
        with suppress(FileNotFoundError), open(f"{self.prefix}.saved", "rb") as file:
            record, _, temporary_path = file.read().partition(b"\n")
            has_ended = exit_code is not None and math.isfinite(counts_from)
            if self.steps >= counts_from or (has_ended and self._got_past_save(exit_code, signalled, temporary_path)):
                return record
        return b""

    def _got_past_save(self, exit_code: int | None, signalled: bool, temporary_path: bytes) -> bool:
        """Whether a worker that has exited since its last save had finished writing that checkpoint."""
        from elasticjob.protocol import causes

        if self.error[0] == causes.PEER or (signalled and exit_code == -signal.SIGKILL):
            return False
        if exit_code == -signal.SIGTERM:  # a handler may save, and then send the signal again
            return bool(self._shared[shared.HANDLES_SIGTERM])
        return exit_code == 0 or signalled or not os.path.exists(temporary_path)

    @property
    def is_past_training(self) -> bool:
        """Whether the script has destroyed its process group, or is exiting."""
        return bool(self._shared[shared.PAST_TRAINING])

    @property
    def error(self) -> tuple[str, str]:
        """The cause and the traceback of an uncaught exception. Both are empty if there was none."""
        with suppress(FileNotFoundError), open(f"{self.prefix}.error", encoding="utf-8", errors="replace") as file:
            return file.readline().strip(), file.read()
        return "", ""
