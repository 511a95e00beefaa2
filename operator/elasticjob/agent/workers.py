"""This node's worker processes in the current round.

torchelastic's own context stops all of them, with a fixed grace, as soon as it sees one fail. So their
exits are watched here, without being collected, until the agent has decided what they mean.
"""

import os
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from elasticjob.agent import reports
from elasticjob.agent.startup import REPORTS_VARIABLE
from elasticjob.agent.warm import ForkServer

_KILL_PATIENCE = 10  # a process stuck in a driver ignores even SIGKILL


class Workers:
    def __init__(self, folder: Path, entrypoint: str, server: ForkServer | None) -> None:
        self._folder, self._server = folder, server
        self._is_python = entrypoint == sys.executable
        self._pids: dict[int, int] = {}
        self._exits: dict[int, int] = {}  # by local rank, in the order seen
        self._readers: list[reports.Reader] = []

    @contextmanager
    def starting(self) -> Iterator[None]:
        """While this is open, torchelastic's workers report here, and are forked if they can be."""
        execute = SubprocessHandler._popen
        self._readers = []

        def start(handler: Any, args: tuple[str, ...], env: dict[str, str]) -> Any:
            prefix = str(self._folder / f"worker{len(self._readers)}")
            self._readers.append(reports.Reader(prefix))
            env = env | {REPORTS_VARIABLE: prefix}
            forked = self._server and self._server.fork(args, env, handler._stdout, handler._stderr)
            return forked or execute(handler, args, env)

        SubprocessHandler._popen = start  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            SubprocessHandler._popen = execute  # type: ignore[method-assign]

    def follow(self, pids: Mapping[int, int]) -> None:
        self._pids, self._exits = dict(pids), {}

    def poll(self) -> None:
        for rank, pid in self._running().items():
            if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self._exits[rank] = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    @property
    def all_exited(self) -> bool:
        return not self._running()

    @property
    def any_succeeded(self) -> bool:
        return 0 in self._exits.values()

    @property
    def first_failure(self) -> int | None:
        """A local rank."""
        return next((rank for rank, code in self._exits.items() if code), None)

    @property
    def steps(self) -> int:
        return self._readers[0].steps

    def exit_code(self, rank: int) -> int:
        return self._exits[rank]

    def traceback(self, rank: int) -> str:
        return self._readers[rank].traceback

    def ask_to_stop(self, number: int) -> None:
        """A script's DataLoader processes are spared: their death would break off its checkpoint."""
        if self._is_python:
            for pid in self._running().values():
                os.kill(pid, number)
        else:
            self.send(number)

    def send(self, number: int) -> None:
        """To each worker and all that it started, even if the worker itself has exited."""
        for pid in self._pids.values():
            with suppress(ProcessLookupError):
                os.killpg(pid, number)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        deadline = time.monotonic() + _KILL_PATIENCE
        self.poll()
        while not self.all_exited and time.monotonic() < deadline:
            time.sleep(0.002)
            self.poll()

    def _running(self) -> dict[int, int]:
        return {rank: pid for rank, pid in self._pids.items() if rank not in self._exits}
