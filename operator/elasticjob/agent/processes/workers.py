"""This node's worker processes.

torchelastic's own context stops all of them, with a fixed grace, as soon as it sees one fail. So their
exits are watched here, without being collected, until the agent has decided what they mean.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from elasticjob.agent.in_worker import reports
from elasticjob.agent.processes.warm import ForkedProcess, ForkServer
from elasticjob.agent.processes.worker_channel import Resident
from elasticjob.protocol.environment import CHANNEL_VARIABLE, REPORTS_VARIABLE
from elasticjob.protocol.records import Progress, Round

_KILL_PATIENCE = 10  # a process stuck in a driver ignores even SIGKILL


@dataclass
class _Worker:
    process: Any
    handler: Any  # torchelastic's, for this round
    reports: reports.Reader
    resident: Resident
    exit_code: int | None = None
    signalled: bool = False  # by us, so that its exit is no failure

    @property
    def at_rest(self) -> bool:
        return self.exit_code is not None or self.resident.paused

    def signal_group(self, number: int) -> None:
        """It and all that it started, even if it has exited itself."""
        self.signalled |= self.exit_code is None
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Workers:
    def __init__(self, folder: Path, entrypoint: str, server: ForkServer | None) -> None:
        self._folder, self._server = folder, server
        self._is_python = entrypoint == sys.executable
        self._workers: list[_Worker] = []  # by local rank
        self.first_failure: int | None = None  # a local rank

    @contextmanager
    def starting(self, order: Round | None) -> Iterator[None]:
        """While this is open, a worker that torchelastic starts is one that has paused, or is forked if it can be."""
        execute = SubprocessHandler._popen
        self.poll()
        paused = {rank: worker for rank, worker in enumerate(self._workers) if self._keep(worker)}
        self._workers, self.first_failure = [], None

        def start(handler: Any, args: tuple[str, ...], env: dict[str, str]) -> Any:
            rank, files = len(self._workers), [_descriptor(handler._stdout, 1), _descriptor(handler._stderr, 2)]
            if not (worker := paused.get(rank)):
                prefix = self._folder / f"worker{rank}"
                reader, resident = reports.Reader(str(prefix)), Resident(prefix)
                own = env | {REPORTS_VARIABLE: str(prefix), CHANNEL_VARIABLE: str(resident.path)}
                forked = self._server and self._server.fork(args, own, files)
                worker = _Worker(forked or execute(handler, args, own), handler, reader, resident)
            worker.handler = handler
            self._workers.append(worker)
            if order:
                worker.resident.invite(files=files, env=_of_the_round(env), round=order.number, steps=order.steps)
            return worker.process

        SubprocessHandler._popen = start  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            SubprocessHandler._popen = execute  # type: ignore[method-assign]

    def poll(self) -> None:
        for rank, worker in enumerate(self._workers):
            if worker.exit_code is None:
                worker.exit_code = worker.process.returncode  # one that outlasted our kill, and torchelastic collected
            if worker.exit_code is not None:
                continue
            ended = os.waitid(os.P_PID, worker.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            worker.resident.poll()
            if ended:
                worker.resident.close()
                worker.exit_code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                if worker.exit_code and not worker.signalled and self.first_failure is None:
                    self.first_failure = rank

    @property
    def sockets(self) -> list[socket.socket]:
        return [end for worker in self._workers for end in worker.resident.sockets]

    @property
    def all_exited(self) -> bool:
        return all(worker.exit_code is not None for worker in self._workers)

    @property
    def at_rest(self) -> bool:
        return all(worker.at_rest for worker in self._workers)

    @property
    def any_can_pause(self) -> bool:
        return any(worker.resident.can_pause and not worker.at_rest for worker in self._workers)

    @property
    def any_finished(self) -> bool:
        return any(worker.exit_code == 0 or worker.resident.done for worker in self._workers)

    @property
    def trouble(self) -> tuple[int, str] | None:
        """A local rank that has paused because a collective failed, and its traceback."""
        return next(((rank, w.resident.trouble) for rank, w in enumerate(self._workers) if w.resident.trouble), None)

    def progress(self, order: Round) -> Progress | None:
        first = self._workers[0]
        if first.resident.can_pause or first.resident.done:
            return Progress(order.number, in_place=True, **told) if (told := first.resident.progress) else None
        return Progress(order.number, order.steps + steps) if (steps := first.reports.steps) else None

    def exit_code(self, rank: int) -> int:
        """As a shell gives it."""
        code = self._workers[rank].exit_code or 0
        return code if code >= 0 else 128 - code

    def traceback(self, rank: int) -> str:
        return self._workers[rank].reports.traceback

    def tell(self, order: str) -> None:
        """Only workers that can pause hear it."""
        for worker in self._workers:
            worker.resident.tell(order)

    def ask_to_stop(self, number: int) -> None:
        """A script's DataLoader processes are spared: their death would break off its checkpoint."""
        self.tell("drain")
        for worker in self._workers:
            if worker.exit_code is not None or worker.resident.can_pause:
                continue
            if self._is_python:
                worker.signalled = True
                os.kill(worker.process.pid, number)
            else:
                worker.signal_group(number)

    def dump_stacks(self) -> None:
        for worker in self._workers:
            if not worker.resident.paused:
                worker.signal_group(reports.DUMP_SIGNAL)

    def abort(self) -> None:
        """Those that can pause are told to, and the others are killed."""
        self.tell("abort")
        for worker in self._workers:
            if worker.exit_code is not None or not worker.resident.can_pause:
                worker.signal_group(signal.SIGKILL)

    def end_round(self) -> None:
        """Kills all that have not paused. To torchelastic, which would stop them, the others have exited."""
        self._kill([worker for worker in self._workers if not worker.resident.paused])
        for worker in self._workers:
            if worker.resident.paused:
                worker.handler.proc = ForkedProcess(worker.process.pid, returncode=0)

    def kill_remaining(self) -> None:
        self._kill([worker for worker in self._workers if worker.exit_code is None])

    def _kill(self, doomed: list[_Worker]) -> None:
        for worker in doomed:
            worker.resident.close()
            worker.signal_group(signal.SIGKILL)
        deadline = time.monotonic() + _KILL_PATIENCE
        self.poll()
        while any(worker.exit_code is None for worker in doomed) and time.monotonic() < deadline:
            time.sleep(0.002)
            self.poll()

    def _keep(self, worker: _Worker) -> bool:
        if worker.resident.paused:
            worker.signalled = False
            return True
        if worker.process.poll() is None:  # it also collects one that died while it was paused
            self._kill([worker])
            worker.process.poll()
        return False


def _descriptor(file: Any, default: int) -> int:
    return int(file.fileno()) if file else default


def _of_the_round(env: dict[str, str]) -> dict[str, str]:
    """What torchelastic has added to the agent's own variables."""
    always = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return {name: value for name, value in env.items() if name in always or os.environ.get(name) != value}
