"""The agent's side of warm starts: it runs the fork server, or says why workers must be executed instead."""

import ctypes
import json
import logging
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from elasticjob.agent.in_worker.fork_server import MAX_MESSAGE
from elasticjob.protocol.environment import FORK_SERVER_VARIABLE

log = logging.getLogger(__name__)

_PR_SET_CHILD_SUBREAPER = 36
_FORK_TIMEOUT = 10
_FIRST_TORCH_IMPORT = re.compile(r"^\s*(import .*\btorch\b|from torch\b)", re.MULTILINE)
_SETS = r"(environ\[|environ\.(setdefault|update)\(|putenv\()[\s{\"']*"
_READ_BY_TORCH = re.compile(_SETS + r"(OMP|MKL|OPENBLAS|KMP|ATEN|TORCH|PYTORCH)_")
_READ_BY_DYNAMO = re.compile(_SETS + r"(TORCHDYNAMO|TORCHINDUCTOR|TORCH_COMPILE|TRITON)_")


class ForkedProcess:
    """As much of `subprocess.Popen` as torchelastic uses."""

    def __init__(self, pid: int, returncode: int | None = None) -> None:
        self.pid, self.returncode = pid, returncode

    def poll(self) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(0.002)
        return code


class ForkServer:
    """Starts and talks to the process that workers are forked from, which spares each the import of torch."""

    def __init__(self, command: Sequence[str]) -> None:
        """Returns once the server is warm, or has been given up on."""
        self._prefix = _python_prefix(command)
        self._environment = dict(os.environ)
        self._socket: socket.socket | None = None
        if self._prefix is None:
            self._give_up("the command is not a plain Python script or module")
            return
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            environment = self._environment | {FORK_SERVER_VARIABLE: str(theirs.fileno())}
            self._process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
            )
        hello = json.loads(self._socket.recv(MAX_MESSAGE) or '{"obstacle": "the fork server ended"}')
        if obstacle := hello["obstacle"] or script_obstacle(self._prefix, hello["modules"]):
            self._give_up(obstacle)

    def fork(self, command: Sequence[str], env: Mapping[str, str], files: Sequence[int]) -> ForkedProcess | None:
        """Forks a worker. None if it has to be executed instead, as one does that NUMA binding has wrapped."""
        if self._socket is None or self._prefix is None or _python_prefix(command) != self._prefix:
            return None
        changes = {name: value for name, value in env.items() if self._environment.get(name) != value}
        request = json.dumps({"env": changes, "arguments": command[len(self._prefix) :]}).encode()
        self._socket.settimeout(_FORK_TIMEOUT)
        with suppress(OSError), _adopting_orphans():
            socket.send_fds(self._socket, [request], files)
            if pid := int(self._socket.recv(32) or 0):
                return ForkedProcess(pid)
        self._give_up("the fork server failed")
        return None

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
            self._process.kill()
            self._process.wait()

    def _give_up(self, why: str) -> None:
        log.warning("Workers will start cold: %s.", why)
        self.close()


def _python_prefix(command: Sequence[str]) -> list[str] | None:
    """The command up to the script's own arguments, if it has the form that torchrun gives a script."""
    length = 4 if list(command[2:3]) == ["-m"] else 3
    return list(command[:length]) if list(command[:2]) == [sys.executable, "-u"] and len(command) >= length else None


def script_obstacle(prefix: Sequence[str], loaded: Sequence[str]) -> str | None:
    """Why the script must start cold, if it must: what would go differently if it imported torch itself."""
    if prefix[2] == "-m":
        folder, script = Path.cwd(), Path(*prefix[3].split(".")).with_suffix(".py")
    else:
        script = Path(prefix[2]).resolve()
        folder = script.parent
    if not any(entry and Path(entry).resolve() == folder for entry in os.environ.get("PYTHONPATH", "").split(":")):
        for name in loaded:
            shadows = (folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file()
            if shadows and name not in sys.builtin_module_names and name not in ("__main__", "elasticjob"):
                return f"{folder} has its own {name!r}, which torch imports too"
    with suppress(OSError):
        source = script.read_text(errors="replace")
        if _READ_BY_TORCH.search(_FIRST_TORCH_IMPORT.split(source)[0]) or _READ_BY_DYNAMO.search(source):
            return "the script sets a variable that torch reads as it is imported"
    return None


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Makes this process the parent of any orphan below it, so that it can wait for a forked worker.

    It is only for a moment: at other times, what workers leave behind is for the container's first process.
    """
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphans")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)
