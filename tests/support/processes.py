"""Finds and signals the processes that a test has started."""

import os
from contextlib import suppress
from pathlib import Path


def with_variable(setting):
    """The ids of those whose environment has this NAME=VALUE. Any of them may end at any moment."""
    found = []
    for entry in Path("/proc").iterdir():
        with suppress(OSError):
            if entry.name.isdecimal() and setting.encode() in (entry / "environ").read_bytes().split(b"\0"):
                found.append(int(entry.name))
    return sorted(found)


def send_signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
