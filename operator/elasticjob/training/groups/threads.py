"""Runs calls in threads that can be abandoned, because two of gloo's waits end only at its timeout.

One is for a dead peer to connect. The other is for a transfer that was under way when its connection broke.
"""

import contextvars
import ctypes
import functools
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from torch.distributed import Work

from elasticjob.training.compat.thread_locals import ThreadLocals
from elasticjob.training.errors import Interrupted

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_POLL_SECONDS = 0.1
_WAITS_FOR_COLLECTIVES = ("/torch/distributed/", "/torch/nn/parallel/", __file__)
_BACKWARD = "/torch/autograd/"
# mallopt's option number and value, by the equivalent environment variable. Setting any option stops glibc from
# adapting the two thresholds, so they are set to the most that it would choose.
_MALLOC_OPTIONS = {
    "MALLOC_TOP_PAD_": (-2, 64 << 20),  # the size of a thread's heap
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
    "MALLOC_TRIM_THRESHOLD_": (-1, 64 << 20),
}


def keep_heaps() -> None:
    """Stops glibc from unmapping a thread's heaps whenever they empty, unless the user has set those options.

    glibc does that only outside the main thread, where each step would then page-fault on its gradients again.
    """
    for variable, option in _MALLOC_OPTIONS.items():
        if variable not in os.environ:
            ctypes.CDLL(None).mallopt(*option)


class _Runner:
    """A thread that serves one call after another. malloc gives each thread a heap, which later rounds then reuse."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="elasticjob-run", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        with suppress(Interrupted):
            while work := self.calls.get():
                work()
                del work  # it holds all that the call has made


_idle: list[_Runner] = []
_undos: dict[object, tuple[threading.Thread, Callable[[], None]]] = {}  # of the open blocks, the innermost last


@contextmanager
def undoing(undo: Callable[[], None]) -> Iterator[None]:
    """Calls `undo` once, when the block ends or its thread is abandoned, so that the next round starts clean."""
    _undos[block := object()] = threading.current_thread(), undo
    try:
        yield
    finally:
        _undo(block)


def _undo(block: object) -> None:
    if found := _undos.pop(block, None):
        found[1]()


def call(
    function: Callable[[], Result],
    abort: Callable[[], None],
    is_stuck: Callable[[threading.Thread, threading.Event], bool],
) -> Result:
    """Returns `function()`, or abandons its thread and raises `Interrupted` once `is_stuck` returns true.

    `is_stuck` is given the thread, and an event that is set when the function has ended.
    """
    results: list[Result] = []
    errors: list[BaseException] = []
    ended, settings = threading.Event(), ThreadLocals()

    def work() -> None:
        try:
            with settings.applied():
                results.append(function())
        except BaseException as error:
            errors.append(error)
        finally:
            ended.set()

    def wait_for_thread() -> None:
        while not ended.wait(_POLL_SECONDS):
            if is_stuck(thread, ended) and not ended.is_set():
                # When its wait does end, it must not go on with the script, or install its group as the default.
                identity = ctypes.c_ulong(thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(Interrupted))
                runner.calls.put(None)
                for block, (owner, _) in reversed(_undos.copy().items()):
                    if owner is thread:
                        _undo(block)
                log.warning("Abandoning a thread that is blocked in gloo until its timeout.")
                raise Interrupted

    runner = _idle.pop() if _idle else _Runner()
    thread = runner.thread
    runner.calls.put(functools.partial(contextvars.copy_context().run, work))
    try:
        wait_for_thread()
    except (KeyboardInterrupt, SystemExit, Exception):  # from a signal's handler
        abort()
        with suppress(Interrupted):
            wait_for_thread()
        raise
    _idle.append(runner)
    if errors:
        raise errors.pop()
    return results[0]


def wait(work: Work) -> None:
    """Waits for a collective in a frame that `is_stuck_in_a_collective` recognises."""
    work.wait()


def is_stuck_in_a_collective(thread: threading.Thread, on_gpu: bool) -> bool:
    """Whether the thread sleeps in distributed code while the process is idle. A slow step must never count.

    On a GPU, another thread runs the backward pass, and would go on to write gradients in the next round.
    """
    folders = _WAITS_FOR_COLLECTIVES if on_gpu else (*_WAITS_FOR_COLLECTIVES, _BACKWARD)
    try:
        before, process_before = _position(thread, folders), time.process_time()
        time.sleep(_POLL_SECONDS)
        idle = time.process_time() - process_before < _POLL_SECONDS / 10
        return before is not None and _position(thread, folders) == before and idle
    except (KeyError, OSError):  # it has ended
        return False


def _position(thread: threading.Thread, folders: tuple[str, ...]) -> tuple[str, ...] | None:
    """Returns the thread's kernel state and context switch counts, or None unless it sleeps in a collective."""
    frame = sys._current_frames()[thread.ident or 0]
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("elasticjob.agent."):  # the agent's timers
        frame = frame.f_back
    file = frame.f_code.co_filename
    lines = Path(f"/proc/self/task/{thread.native_id}/status").read_text().splitlines()
    facts = tuple(line for line in lines if line.startswith("State") or "ctxt_switches" in line)
    return facts if "sleeping" in facts[0] and any(folder in file for folder in folders) else None
