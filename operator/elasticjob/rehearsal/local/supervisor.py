"""Runs one node's command, and leaves none of its processes behind: supervisor.py COMMAND...

A line on stdin sends the command SIGTERM, and the end of stdin kills it. So it also ends with a rehearsal that was
itself killed. It runs by its path, with the standard library alone.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SET_CHILD_SUBREAPER = 36


def main() -> None:
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)  # workers have sessions of their own, and so escape a killpg
    command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)

    def obey() -> None:
        for _ in sys.stdin:
            command.terminate()
        command.kill()

    threading.Thread(target=obey, daemon=True).start()
    code = command.wait()
    while children := list(_children()):  # each killed child's own children are reparented to this process
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
    os._exit(code if code >= 0 else 128 - code)


def _children() -> Iterator[int]:
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):  # it has ended
            if f"\nPPid:\t{os.getpid()}\n".encode() in status.read_bytes():
                yield int(status.parent.name)


if __name__ == "__main__":
    main()
