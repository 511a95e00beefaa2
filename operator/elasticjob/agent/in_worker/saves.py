"""Tells the agent that the script has saved its trained weights, once that checkpoint is known to be complete.

A call that has returned is not enough: more files, other ranks' shards, a rename or an upload may have to follow. So a
save counts when the script takes another step, exits by itself, or is seen to have nothing of that kind left to do.
"""

import math
import os
import re
import signal
import sys
import threading
import time
from traceback import walk_stack

from elasticjob.agent.in_worker import shared, weights
from elasticjob.agent.in_worker.checkpoint_calls import Save
from elasticjob.agent.in_worker.weights import Weights
from elasticjob.protocol import records

_TEMPORARY = re.compile(r"tmp|(?<![a-z])(temp|part|partial|new|incomplete)(?![a-z])", re.IGNORECASE)
_MOST_PATHS, _LONGEST_PATH = 4, 500
_MOST_LAYOUTS = 8
_POLL_SECONDS = 0.05
_NEXT_FILE_SECONDS = 0.5  # weights without their optimizer are often the first of several files


def is_temporary(path: str) -> bool:
    """Whether the file or its folder has a name that suggests a rename or an upload once it is complete."""
    return any(_TEMPORARY.search(name) for name in path.split("/")[-2:])


class SaveReporter:
    """Keeps the job's record of what it has saved, and adds this process's saves to it."""

    def __init__(self, order: records.Round, prefix: str, numbers: "memoryview[float]") -> None:
        self._round, self._file, self._numbers = order.number, f"{prefix}.saved", numbers
        self._paths, self._first_weights = order.saved_paths, weights.decode(order.first_weights)
        self._written: records.Saved | None = None
        self._trained: dict[str, Weights] = {}  # by layout, as they were before their first step
        self._saved_layouts: set[str] = set()  # by this process
        self._saves = 0
        self.keeps_first_weights = order.mode == "Auto"

    def note_training(self, trained: Weights) -> None:
        """Records an optimizer's weights as they are before its first step."""
        earlier = self._trained.setdefault(trained.layout, trained)
        if trained.layout in self._saved_layouts and not earlier.are_the_same_tensors(trained):
            # The script trains several such models in turn, as in cross-validation, so fresh weights are no fault.
            self._trained[trained.layout] = trained
            self._saved_layouts.remove(trained.layout)
            self._first_weights.pop(trained.layout, None)
            self._write(counts_from=0)

    def before_save(self) -> None:
        self._saves += 1
        if self._is_waiting:
            self._numbers[shared.SAVE_COUNTS_FROM] = math.inf

    def after_save(self, save: Save) -> None:
        if self._add(save) or self._is_waiting:
            self._numbers[shared.HANDLES_SIGTERM] = callable(signal.getsignal(signal.SIGTERM))
            self._write(self._numbers[shared.STEPS] + 1, save.path if is_temporary(save.path) else "")
            if save.path:
                pause = _POLL_SECONDS if save.contents.has_optimizer or save.is_collective else _NEXT_FILE_SECONDS
                watch = save.path, pause, self._saves, threading.get_ident()
                threading.Thread(target=self._count_when_done, args=watch, name="elasticjob-save", daemon=True).start()

    @property
    def _is_waiting(self) -> bool:
        return self._numbers[shared.SAVE_COUNTS_FROM] > self._numbers[shared.STEPS]

    def _add(self, save: Save) -> bool:
        """Adds a save to the record if it is a checkpoint. Returns whether there is something new to report."""
        if not (save.path or save.is_collective or save.contents.has_optimizer):
            return False  # weights alone in a buffer are a copy
        if save.is_collective and os.environ.get("RANK", "0") != "0":  # only rank 0's shards start the same at any size
            return False
        held = [trained for trained in list(self._trained.values()) if trained.are_in(save.contents)]
        for trained in held:
            self._saved_layouts.add(trained.layout)
            is_new = trained.layout not in self._first_weights and len(self._first_weights) < _MOST_LAYOUTS
            if is_new and self.keeps_first_weights:
                self._first_weights[trained.layout] = trained.outdated_digests(save.contents)
        if held and 0 < len(save.path) <= _LONGEST_PATH and save.path.isprintable():
            self._paths = tuple(dict.fromkeys((*self._paths, save.path)))[:_MOST_PATHS]
        return bool(held) and self._record != self._written

    @property
    def _record(self) -> records.Saved:
        return records.Saved(self._round, self._paths, weights.encode(self._first_weights))

    def _write(self, counts_from: float, temporary_path: str = "") -> None:
        self._numbers[shared.SAVE_COUNTS_FROM], record = counts_from, self._record
        with open(partial := f"{self._file}.{os.getpid()}.{threading.get_ident()}", "wb") as file:
            file.write(records.encode(record) + b"\n" + os.fsencode(temporary_path))
        os.replace(partial, self._file)
        self._written = record

    def _count_when_done(self, path: str, pause: float, saves: int, thread: int) -> None:
        """Marks the save as complete once no rename or barrier is pending. The next step may be minutes away."""
        time.sleep(pause)
        while self._saves == saves and self._is_waiting:
            if not (is_temporary(path) and os.path.exists(path)) and not _is_in_a_barrier(thread):
                self._numbers[shared.SAVE_COUNTS_FROM] = 0
            time.sleep(_POLL_SECONDS)


def _is_in_a_barrier(thread: int) -> bool:
    """Whether that thread waits for other ranks, which may still be writing their shards."""
    top = sys._current_frames().get(thread)
    return top is not None and any(frame.f_code.co_name.endswith("barrier") for frame, _ in walk_stack(top))
