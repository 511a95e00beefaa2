"""Finds and signals the processes that a test has started."""

import os
from contextlib import suppress
from pathlib import Path


def with_variable(setting):
    """The ids of those whose environment has this NAME=VALUE."""
    return _whose("environ", [setting])


def with_arguments(*words):
    """The ids of those whose command line has all of these words."""
    return _whose("cmdline", words)


def _whose(file, words):
    found = []
    for entry in Path("/proc").iterdir():
        with suppress(OSError):  # any of them may end at any moment
            if entry.name.isdecimal() and set(map(str.encode, words)) <= set((entry / file).read_bytes().split(b"\0")):
                found.append(int(entry.name))
    return sorted(found)


def send_signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
