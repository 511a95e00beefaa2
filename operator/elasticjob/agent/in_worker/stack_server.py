"""Lets the agent ask any of a worker's Python processes for its stacks, without disturbing it.

A thread answers, because a signal would interrupt system calls, and would read the stacks of threads that are running.
The signal is only for a process in which one thread never lets another run.
"""

import _thread
import faulthandler
import os
import signal
import socket
import sys
from contextlib import suppress

SIGNAL = signal.SIGURG  # which does nothing to a process that has no handler, as when Python is ending


def address(pid: int) -> str:
    """Returns the address of that process's socket.

    It is in Linux's abstract namespace, so that no file outlives a DataLoader's process. Pods may share that namespace,
    so the address includes the PID namespace.
    """
    return f"\0elasticjob/stacks/{os.stat('/proc/self/ns/pid').st_ino}/{pid}"


def start(prefix: str) -> None:
    """Starts serving stacks: this process and its forks append theirs to the file PREFIX.stacks on request."""
    file = os.open(f"{prefix}.stacks", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    faulthandler.register(SIGNAL, file, all_threads=True)
    listeners: list[socket.socket] = []

    def listen() -> None:
        with suppress(OSError, RuntimeError):
            while listeners:
                listeners.pop().close()  # the parent's
            listeners.append(listener := socket.socket(socket.AF_UNIX))
            listener.settimeout(None)
            listener.bind(address(os.getpid()))
            listener.listen()
            _thread.start_new_thread(_serve, (listener, file))

    listen()
    os.register_at_fork(after_in_child=listen)


def _serve(listener: socket.socket, file: int) -> None:
    """Answers each connection with the count of collectives, once the stacks are in the file."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with suppress(OSError):
        while True:
            with listener.accept()[0] as caller, suppress(OSError):
                if caller.recv(1):
                    caller.send(b"", socket.MSG_NOSIGNAL)  # raises if the caller has given up meanwhile
                    faulthandler.dump_traceback(file, all_threads=True)
                    caller.send(b"%d" % _collectives_started(), socket.MSG_NOSIGNAL)


def _collectives_started() -> int:
    """Returns how many collectives the default group has started, or 0 if there is no group or it does not count."""
    with suppress(KeyError, AttributeError, RuntimeError):
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    return 0
