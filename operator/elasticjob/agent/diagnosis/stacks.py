"""Collects the stacks of a worker and of the processes that it has started.

`kubectl elasticjob stacks` runs this module in the pod, where it prints those of all workers as JSON.
"""

import fcntl
import json
import os
import re
import shlex
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from elasticjob.agent.in_worker import shared, stack_server
from elasticjob.protocol.stacks import Frame, Stack, to_json

_ANSWER_TIMEOUT = 1
_SIGNAL_SECONDS = 0.1
_MOST_PROCESSES = 64
_THREAD = re.compile(r"^(?:Current t|T)hread (0x[\da-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Target(NamedTuple):
    """A worker whose stacks can be collected."""

    rank: int
    pid: int
    prefix: str  # of its reports' files


def offer(folder: Path, targets: Sequence[Target]) -> None:
    """Writes the shell script that `kubectl elasticjob stacks` runs, with this round's workers as its argument."""
    library = Path(__file__).parents[3]
    words = [f"PYTHONPATH={library}", sys.executable, "-S", "-m", __name__, json.dumps(targets)]
    (new := folder / "stacks.new").write_text(f"exec env {shlex.join(words)}\n")
    new.replace(folder / "stacks")


def collect(targets: Sequence[Target]) -> list[Stack]:
    """Returns a stack for each worker that still exists. They are asked in parallel, because some may be slow."""
    with ThreadPoolExecutor(_MOST_PROCESSES) as pool:
        return [stack for stack in pool.map(_of_worker, targets) if stack]


def bytes_written(target: Target) -> int:
    """Returns how many bytes the worker and its descendants have written."""
    total = 0
    for pid in _family(target.pid):
        with suppress(OSError):
            total += sum(map(int, re.findall(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())))
    return total


def parse(dump: str, thread: int) -> tuple[Frame, ...]:
    """Parses faulthandler's dump, and returns the frames of the training thread, innermost first.

    That is the library's thread, or else the one with the id `thread`, or else the main thread. The main thread's
    frames are appended to any other's.
    """
    threads = {
        int(number, 16): tuple(Frame(file, int(line), function) for file, line, function in _FRAME.findall(lines))
        for number, lines in _THREAD.findall(dump)
    }
    if not threads:
        return ()
    main = [*threads.values()][-1]
    helpers = (found for found in threads.values() if any(f.function == "_begin_round" for f in found))
    chosen = next(helpers, None) or threads.get(thread) or main
    return chosen if chosen is main else chosen + main


def _of_worker(target: Target) -> Stack | None:
    numbers, family = shared.mapped(target.prefix), list(_family(target.pid))[:_MOST_PROCESSES]
    if (stepped := int(numbers[shared.PROCESS])) in family:  # the worker may be a shell around it
        family.insert(0, family.pop(family.index(stepped)))
    with Path(f"{target.prefix}.stacks").open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # the agent and the plugin may ask at the same time
        found = [stack for pid in family if (stack := _ask(target.rank, pid, int(numbers[shared.THREAD]), file))]
    if not found:
        return None
    loaders = [loader for stack in found[1:] if (loader := _as_loader(stack))]
    return found[0]._replace(loaders=tuple(loaders))


def _as_loader(stack: Stack) -> Stack | None:
    """Returns a DataLoader process's stack without the frames inherited from its parent.

    For any other process it returns None, unless that process is frozen.
    """
    names = [frame.function for frame in stack.frames]
    if "_worker_loop" in names:
        return stack._replace(frames=stack.frames[: names.index("_worker_loop") + 1])
    return stack if stack.is_frozen else None


def _ask(rank: int, pid: int, thread: int, file: BinaryIO) -> Stack | None:
    """Returns the stack of one process, or None if it has ended or is not Python."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as end:
        end.settimeout(_ANSWER_TIMEOUT)
        with suppress(BlockingIOError):  # one that has long been frozen has a full queue
            end.connect(stack_server.address(pid))
        if _stat(pid)[0] in (b"T", b"t"):
            return Stack(rank, pid, is_frozen=True)
        file.truncate(0)
        if (collectives := _answer(end)) is None:
            os.kill(pid, stack_server.SIGNAL)
            time.sleep(_SIGNAL_SECONDS)
        file.seek(0)
        frames = parse(file.read().decode(errors="replace"), thread)
        return Stack(rank, pid, frames, collectives or 0, is_frozen=not frames)
    return None


def _answer(end: socket.socket) -> int | None:
    with suppress(OSError, ValueError):
        end.send(b"?")
        return int(end.recv(32))
    return None


def _stat(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat, starting with the state."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _family(pid: int) -> Iterator[int]:
    """Yields the process and its descendants, parents first."""
    children = defaultdict(list)
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            children[int(_stat(int(entry.name))[1])].append(int(entry.name))
    found = [pid]
    for parent in found:
        yield parent
        found += children.pop(parent, [])


if __name__ == "__main__":
    print(to_json(collect([Target(*fields) for fields in json.loads(sys.argv[1])])))
