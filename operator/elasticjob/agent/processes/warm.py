"""The agent's side of warm starts: it runs the fork server, or says why workers must be executed instead."""

import ctypes
import json
import logging
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from elasticjob.agent.in_worker.fork_server import MAX_MESSAGE
from elasticjob.agent.in_worker.imports import Imports
from elasticjob.protocol.environment import FORK_SERVER_VARIABLE

log = logging.getLogger(__name__)

_PR_SET_CHILD_SUBREAPER = 36
_FORK_TIMEOUT = 10
_MOST_TRIES = 4
_FIRST_TORCH_IMPORT = re.compile(r"^\s*(import .*\btorch\b|from torch\b)", re.MULTILINE)
_SETS = r"(environ\[|environ\.(setdefault|update)\(|putenv\()[\s{\"']*"
_READ_BY_TORCH = re.compile(_SETS + r"(OMP|MKL|OPENBLAS|KMP|ATEN|TORCH|PYTORCH)_")
_READ_BY_DYNAMO = re.compile(_SETS + r"(TORCHDYNAMO|TORCHINDUCTOR|TORCH_COMPILE|TRITON)_")


class ForkedProcess:
    """Implements the part of `subprocess.Popen` that torchelastic uses, for a forked worker."""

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
    """Starts and talks to the process that workers are forked from, which spares each its imports."""

    def __init__(self, command: Sequence[str], imports: bytes) -> None:
        """Starts the server, and waits until it is ready or has failed. `imports` are the script's, if known."""
        self._command, self._prefix = command, _python_prefix(command)
        self._environment = dict(os.environ)
        self._lock = threading.Lock()  # a thread may replace the server
        self._server: _Server | None = None
        self._is_closed, self.knows_imports = False, bool(imports)
        if self._prefix is None:
            self._give_up("the command is not a plain Python script or module")
            return
        ahead = Imports.decode(imports) if imports else Imports([], {})
        self._server = self._start_with(ahead) if ahead.modules else None
        if self._server is None:
            self._server, hello = self._start(Imports([], {}))
            if hello["obstacle"]:
                self._give_up(hello["obstacle"])

    def import_ahead(self, imports: bytes) -> None:
        """Starts a server with the script's imports in the background. It replaces the current one when it is ready."""

        def replace() -> None:
            server = self._start_with(ahead)
            with self._lock:
                if server and not self._is_closed:
                    server, self._server = self._server, server
            if server:
                server.close()

        self.knows_imports, ahead = True, Imports.decode(imports)
        if self._server and ahead.modules:
            threading.Thread(target=replace, name="elasticjob-imports", daemon=True).start()

    def fork(self, command: Sequence[str], env: Mapping[str, str], files: Sequence[int]) -> ForkedProcess | None:
        """Forks a worker. Returns None if it must be executed instead, as when NUMA binding has wrapped its command."""
        with self._lock:
            if self._server is None or self._prefix is None or _python_prefix(command) != self._prefix:
                return None
            changes = {name: value for name, value in env.items() if self._environment.get(name) != value}
            request = json.dumps({"env": changes, "arguments": command[len(self._prefix) :]}).encode()
            self._server.end.settimeout(_FORK_TIMEOUT)
            with suppress(OSError), _adopting_orphans():
                socket.send_fds(self._server.end, [request], files)
                if pid := int(self._server.end.recv(32) or 0):
                    return ForkedProcess(pid)
        self._give_up("the fork server failed")
        return None

    def close(self) -> None:
        with self._lock:
            server, self._server, self._is_closed = self._server, None, True
        if server:
            server.close()

    def _start_with(self, imports: Imports) -> "_Server | None":
        """Starts a server with as many of these imports as are safe, or returns None.

        Each attempt finds packages that are unsafe, or that import an unsafe one, and the next leaves them out.
        """
        for _ in range(_MOST_TRIES):
            server, hello = self._start(imports)
            for package, reason in hello["unsafe"].items():
                log.warning("%s is not imported ahead, because it %s as it is imported.", package, reason)
            if not (hello["unsafe"] or hello["obstacle"]):
                log.info("The script's installed packages are imported ahead.")
                return server
            server.close()
            if not hello["unsafe"]:
                break
            imports = imports.without(hello["unsafe"])
        log.warning("Only torch is imported ahead: %s.", hello["obstacle"] or "too many packages are unsafe")
        return None

    def _start(self, imports: Imports) -> "tuple[_Server, dict[str, Any]]":
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            environment = self._environment | {FORK_SERVER_VARIABLE: str(theirs.fileno())}
            process = subprocess.Popen(
                self._command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
            )
        hello: dict[str, Any] = {"obstacle": "the fork server ended", "unsafe": {}}
        with suppress(ConnectionError):
            ours.send(imports.encode())
            hello |= json.loads(ours.recv(MAX_MESSAGE) or "{}")
        hello["obstacle"] = hello["obstacle"] or script_obstacle(self._prefix or (), hello["modules"])
        return _Server(process, ours), hello

    def _give_up(self, why: str) -> None:
        log.warning("Workers will start cold: %s.", why)
        self.close()


class _Server(NamedTuple):
    process: subprocess.Popen[bytes]
    end: socket.socket

    def close(self) -> None:
        self.end.close()
        self.process.kill()
        self.process.wait()


def _python_prefix(command: Sequence[str]) -> list[str] | None:
    """Returns the command without the script's arguments, or None if it is not `python -u [-m] SCRIPT ...`."""
    length = 4 if list(command[2:3]) == ["-m"] else 3
    return list(command[:length]) if list(command[:2]) == [sys.executable, "-u"] and len(command) >= length else None


def script_obstacle(prefix: Sequence[str], loaded: Sequence[str]) -> str | None:
    """Returns why the script would behave differently if torch were imported before it, or None if it would not."""
    if prefix[2] == "-m":
        folder, script = Path.cwd(), Path(*prefix[3].split(".")).with_suffix(".py")
    else:
        script = Path(prefix[2]).resolve()
        folder = script.parent
    if not any(entry and Path(entry).resolve() == folder for entry in os.environ.get("PYTHONPATH", "").split(":")):
        for name in loaded:
            shadows = (folder / f"{name}.py").is_file() or (folder / name / "__init__.py").is_file()
            if shadows and name not in sys.builtin_module_names and name not in ("__main__", "elasticjob"):
                return f"{folder} has its own {name!r}, which would be imported ahead from elsewhere"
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
