"""Manages this node's worker processes.

torchelastic's own context stops all of them, with a fixed grace period, as soon as it sees one fail. So their exits are
watched here without reaping them, until the agent has decided what they mean.
"""

import json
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

from elasticjob.agent.diagnosis.stacks import Target
from elasticjob.agent.in_worker import reports
from elasticjob.agent.processes.progress import RestartedProgress
from elasticjob.agent.processes.warm import ForkedProcess, ForkServer
from elasticjob.agent.processes.worker_channel import WorkerChannel
from elasticjob.protocol import causes, records
from elasticjob.protocol.channel import Fault, StateReport
from elasticjob.protocol.environment import (
    CHANNEL_VARIABLE,
    CHECKPOINT_FOLDER_VARIABLE,
    COMMAND_SUFFIX,
    EXCHANGES_FILE,
    LOADING_VARIABLE,
    REPORTS_VARIABLE,
    ROUND_VARIABLE,
    SAME_RUN_FILE,
)
from elasticjob.protocol.records import MAX_NAMES, Checkpoint, Notice, Progress, Round, Saved

_KILL_TIMEOUT = 10  # a process stuck in a driver ignores even SIGKILL


@dataclass
class _Worker:
    process: Any
    handler: Any  # torchelastic's, for this round
    reports: reports.ReportReader
    channel: WorkerChannel
    is_held: bool  # whether it was started in the mode Held
    exit_code: int | None = None
    signalled: bool = False  # by us, so that its exit is no failure
    stays: bool = False  # for the next round, although it has not paused

    @property
    def stopped(self) -> bool:
        return self.exit_code is not None or self.channel.paused

    @property
    def is_finishing(self) -> bool:
        """Whether its training has ended, apparently without error. A script that uses the library reports that."""
        if self.exit_code is not None:
            return self.exit_code == 0
        return self.channel.done or (not self.channel.can_pause and self.reports.is_past_training)

    @property
    def is_frozen(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped it. The process must not have been reaped."""
        found = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return found is not None and found.si_code == os.CLD_STOPPED

    def signal_group(self, number: int) -> None:
        """Signals the worker's process group, even if the worker itself has exited."""
        self.signalled |= self.exit_code is None
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Workers:
    """All of this node's workers, by local rank. Each is running, has paused between rounds, or has exited."""

    def __init__(self, folder: Path, entrypoint: str, server: ForkServer | None) -> None:
        self.folder, self._server = folder, server
        self._restarted = RestartedProgress()
        self._is_python = entrypoint == sys.executable
        self._workers: list[_Worker] = []  # by local rank
        self.first_failure: int | None = None  # a local rank
        self.first_clean_exit: int | None = None  # likewise
        self._upload_problem = ""  # of the agent's own upload, after the script has succeeded
        self.preparation = 0  # the number of the preparation that the workers were last sent

    @contextmanager
    def starting(self, order: Round, is_ahead: bool = False) -> Iterator[None]:
        """Patches torchelastic, while the context is open, to reuse paused workers and to fork new ones if it can."""
        execute = SubprocessHandler._popen
        self.poll()
        is_held = order.mode == "Held"
        self._kill([w for w in self._workers if w.exit_code is None and w.is_held != is_held])  # they have the adapter
        is_whole = all(worker.exit_code is None for worker in self._workers)  # or those that load would wait for it
        paused = {rank: w for rank, w in enumerate(self._workers) if self._keep(w, w.stays and is_whole)}
        self._workers, self.first_failure, self.first_clean_exit = [], None, None

        def start(handler: Any, args: tuple[str, ...], env: dict[str, str]) -> Any:
            rank, files = len(self._workers), [_descriptor(handler._stdout, 1), _descriptor(handler._stderr, 2)]
            env = env | {CHECKPOINT_FOLDER_VARIABLE: order.checkpoint_folder} if order.checkpoint_folder else env
            env = env if is_ahead else env | {ROUND_VARIABLE: str(order.number)}
            if not (worker := paused.get(rank)):
                prefix = self.folder / f"worker{rank}"
                reader = reports.ReportReader(str(prefix), b"" if is_ahead else records.encode(order))
                channel, args = WorkerChannel(prefix), (*args, *order.resume_args)
                own = env | {REPORTS_VARIABLE: str(prefix), CHANNEL_VARIABLE: str(channel.path)}
                own |= _of_the_mode(env, order, is_ahead)
                prefix.with_suffix(COMMAND_SUFFIX).write_text(json.dumps([os.fspath(Path.cwd()), args]))
                forked = self._server and self._server.fork(args, own, files)
                worker = _Worker(forked or execute(handler, args, own), handler, reader, channel, is_held)
            worker.handler = handler
            self._workers.append(worker)
            if not is_ahead:
                worker.channel.offer_round(
                    files=files,
                    env=_of_the_round(env),
                    round=order.number,
                    steps=order.steps,
                    preparation=order.preparation,
                    grace=order.grace,
                    traced_step=order.traced_step,
                    skipped_steps=order.skipped_steps,
                )
            return worker.process

        SubprocessHandler._popen = start  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            SubprocessHandler._popen = execute  # type: ignore[method-assign]

    def poll(self) -> None:
        """Reads the workers' messages and exit codes without blocking, and records the first failure."""
        for rank, worker in enumerate(self._workers):
            if worker.exit_code is None:
                worker.exit_code = worker.process.returncode  # it outlasted our kill, and torchelastic reaped it
            if worker.exit_code is not None:
                continue
            ended = os.waitid(os.P_PID, worker.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            worker.channel.poll()
            if ended:
                worker.channel.close()
                worker.exit_code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                if worker.exit_code and not worker.signalled and self.first_failure is None:
                    self.first_failure = rank
                elif worker.exit_code == 0 and not worker.signalled and self.first_clean_exit is None:
                    self.first_clean_exit = rank

    @property
    def sockets(self) -> list[socket.socket]:
        return [end for worker in self._workers for end in worker.channel.sockets]

    @property
    def all_exited(self) -> bool:
        return all(worker.exit_code is not None for worker in self._workers)

    @property
    def stopped(self) -> bool:
        """Whether each worker has exited or paused."""
        return all(worker.stopped for worker in self._workers)

    @property
    def any_can_pause(self) -> bool:
        return any(worker.channel.can_pause and not worker.stopped for worker in self._workers)

    @property
    def any_paused_holder(self) -> bool:
        return any(worker.channel.paused and worker.channel.state.held for worker in self._workers)

    @property
    def any_busy_holder(self) -> bool:
        """Whether a worker that holds the state has yet to pause, and may still do so."""
        running = (worker for worker in self._workers if worker.channel.can_pause and not worker.stopped)
        return any(worker.channel.state.held and not worker.is_frozen for worker in running)

    @property
    def is_prepared(self) -> bool | None:
        """Whether all workers have completed their preparation, or None while that is still open."""
        answers = {
            w.channel.is_prepared if w.exit_code is None and not w.channel.done else False for w in self._workers
        }
        return False if False in answers or not answers else None if None in answers else True

    @property
    def all_done(self) -> bool:
        """Whether all resize in place, and have come to the end of their training."""
        return all(worker.channel.done for worker in self._workers)

    @property
    def any_ending(self) -> bool:
        return any(worker.channel.is_ending and not worker.stopped for worker in self._workers)

    @property
    def any_finishing(self) -> bool:
        return any(worker.is_finishing for worker in self._workers)

    @property
    def all_finishing(self) -> bool:
        return all(worker.is_finishing for worker in self._workers)

    @property
    def steps(self) -> int:
        return sum(worker.reports.steps for worker in self._workers)

    @property
    def state(self) -> StateReport:
        """The latest state and the newest checkpoint among the workers, with any problems that they report."""
        states = [worker.channel.state for worker in self._workers]
        uploads = [problem.decode() for problem in self._read("problem")]
        return StateReport(
            held=max((state.held for state in states if state.held), default=None),
            saved_step=max((state.saved_step for state in states if state.saved_step is not None), default=None),
            storage_problem=max([*(state.storage_problem for state in states), *uploads, self._upload_problem]),
            differing_parts=tuple(sorted({part for state in states for part in state.differing_parts})[:MAX_NAMES]),
            is_sharded=any(state.is_sharded for state in states),
            same_run=(self.folder / SAME_RUN_FILE).exists(),
        )

    @property
    def fault(self) -> tuple[int, Fault] | None:
        """A local rank that has paused by itself, and why. A failed collective may only follow from another cause."""
        faults = ((rank, worker.channel.fault) for rank, worker in enumerate(self._workers) if worker.channel.fault)
        return min(faults, key=lambda found: found[1].cause == causes.PEER, default=None)

    def progress(self, order: Round) -> Progress | None:
        """Returns the first worker's progress: commits if it uses the library, and else optimizer steps."""
        first = self._workers[0]
        if not (first.channel.can_pause or first.channel.done):
            return self._restarted.follow(order, first.reports)
        if (told := first.channel.progress) and "loss" not in told:  # so the record changes only with a report
            told["loss"] = first.reports.loss(told["accumulation"])
        return Progress(order.number, in_place=True, **told) if told else None

    @property
    def saved(self) -> Saved | None:
        """The record of the first worker that has saved. Workers that resize in place find their state without it."""
        restarted = (worker for worker in self._workers if not (worker.channel.can_pause or worker.channel.done))
        with suppress(records.FormatError):
            for worker in restarted:
                if record := worker.reports.saved(worker.exit_code, worker.signalled):
                    return records.decode(Saved, record)
        return None

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint that a worker has saved or resumed from."""
        found = (records.decode(Checkpoint, data) for data in self._read("checkpoint"))
        return max(found, key=lambda checkpoint: (checkpoint.round, checkpoint.step), default=None)

    @property
    def notice(self) -> Notice | None:
        found = (records.decode(Notice, data) for data in self._read("notice"))
        return max(found, key=lambda notice: notice.round, default=None)

    @property
    def outputs(self) -> dict[str, int]:
        """The folders to upload once the script has succeeded, each with the time from which its files count."""
        return {folder: since for data in self._read("outputs") for folder, since in json.loads(data).items()}

    def note_upload_problem(self, problem: str) -> None:
        self._upload_problem = problem

    def _read(self, suffix: str) -> list[bytes]:
        return [data for worker in self._workers if (data := worker.reports.read(suffix))]

    def readers(self, first_rank: int) -> dict[Target, reports.ReportReader]:
        """Returns each worker's report reader, keyed by the `Target` for collecting its stacks."""
        ranked = enumerate(self._workers, start=first_rank)
        return {Target(rank, worker.process.pid, worker.reports.prefix): worker.reports for rank, worker in ranked}

    def import_ahead(self) -> bytes:
        """Preloads a restarted script's imports in the fork server. Returns them the first time, and b"" otherwise."""
        first = self._workers[0]
        if self._server is None or self._server.knows_imports or first.channel.can_pause or first.channel.done:
            return b""
        if imports := first.reports.imports:
            self._server.import_ahead(imports)
        return imports

    def learn_imports(self, imports: bytes) -> None:
        """Preloads in the fork server the imports that another node has published, unless it already has some."""
        if imports and self._server and not self._server.knows_imports:
            self._server.import_ahead(imports)

    @property
    def exchanges(self) -> bytes:
        """The record of the collectives that the script has run while it loaded, or b""."""
        with suppress(FileNotFoundError):
            return (self.folder / EXCHANGES_FILE).read_bytes()
        return b""

    def learn_exchanges(self, exchanges: bytes) -> None:
        """Gives the workers another node's record, unless they have one."""
        if exchanges and not self.exchanges:
            (self.folder / EXCHANGES_FILE).write_bytes(exchanges)

    def exit_code(self, rank: int) -> int:
        """Returns that worker's exit code as a shell gives it, with 128 plus the number for a signal."""
        code = self._workers[rank].exit_code or 0
        return code if code >= 0 else 128 - code

    def error(self, rank: int) -> tuple[str, str]:
        """Returns the cause and the traceback of that worker's failure."""
        return self._workers[rank].reports.error

    def tell(self, order: str, **fields: Any) -> None:
        """Sends an order to the workers that use the library."""
        for worker in self._workers:
            worker.channel.tell(order, **fields)

    def prepare(self, order: Round | None, place: int) -> None:
        """Tells the workers to prepare that round, in which this node has the rank `place`. None cancels that."""
        self.preparation, procs = (order.preparation, [n for _, n, _ in order.members]) if order else (0, [])
        shared = {"MASTER_ADDR": order.host, "MASTER_PORT": order.port, "WORLD_SIZE": sum(procs)} if order else {}
        for rank, worker in enumerate(self._workers, start=sum(procs[:place])):
            env = {name: str(value) for name, value in (shared | {"RANK": rank}).items()}
            worker.channel.prepare(self.preparation, env)

    def ask_to_stop(self, number: int) -> None:
        """Asks each worker to stop, by an order if it uses the library, and else by that signal.

        A script's DataLoader processes are spared, because their death would break off its checkpoint.
        """
        self.tell("drain")
        for worker in self._workers:
            if worker.exit_code is not None or worker.channel.can_pause:
                continue
            if self._is_python:
                worker.signalled = True
                os.kill(worker.process.pid, number)
            else:
                worker.signal_group(number)

    def dump_stacks(self) -> None:
        for worker in self._workers:
            if not worker.channel.paused:
                worker.signal_group(reports.DUMP_SIGNAL)

    def abort(self) -> None:
        """Tells workers that can pause to do so at once, and kills the others."""
        self.tell("abort")
        for worker in self._workers:
            if worker.exit_code is not None or not worker.channel.can_pause:
                worker.signal_group(signal.SIGKILL)

    def end_round(self, all_stay: bool = False) -> None:
        """Kills the workers that have not paused, unless `all_stay` keeps them to switch rounds or to finish loading.

        The surviving workers are shown to torchelastic as exited, so that it does not stop them.
        """
        self._kill([worker for worker in self._workers if not (worker.channel.paused or all_stay)])
        for worker in self._workers:
            worker.stays = all_stay
            if worker.channel.paused or all_stay:
                worker.handler.proc = ForkedProcess(worker.process.pid, returncode=0)

    def kill_remaining(self) -> None:
        self._kill([worker for worker in self._workers if worker.exit_code is None])

    def _kill(self, workers: list[_Worker]) -> None:
        for worker in workers:
            worker.channel.close()
            worker.signal_group(signal.SIGKILL)
        deadline = time.monotonic() + _KILL_TIMEOUT
        self.poll()
        while any(worker.exit_code is None for worker in workers) and time.monotonic() < deadline:
            time.sleep(0.002)
            self.poll()

    def _keep(self, worker: _Worker, stays: bool) -> bool:
        """Keeps a worker for the next round if it has paused or is to stay, and returns True.

        Kills and reaps any other.
        """
        if worker.channel.paused or stays:
            worker.signalled = worker.stays = False
            return True
        if worker.process.poll() is None:  # this also reaps one that died while it was paused
            self._kill([worker])
            worker.process.poll()
        return False


def _descriptor(file: Any, default: int) -> int:
    return int(file.fileno()) if file else default


def _of_the_mode(env: dict[str, str], order: Round, is_ahead: bool) -> dict[str, str]:
    """Returns the variables that tell a new worker its mode. In the mode SameRun, they also give it the full size."""
    if not order.mode:
        return {}
    size = str(order.full_nodes * int(env["LOCAL_WORLD_SIZE"]))
    sizes = {"WORLD_SIZE": size, "ROLE_WORLD_SIZE": size, "GROUP_WORLD_SIZE": str(order.full_nodes)}
    loading = {LOADING_VARIABLE: f"{order.mode} {0 if is_ahead else env['WORLD_SIZE']} {size} {order.steps}"}
    return loading | (sizes if order.mode == "SameRun" else {})


def _of_the_round(env: dict[str, str]) -> dict[str, str]:
    """Returns the variables that torchelastic has set for this round, without those that the agent had already."""
    always = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return {name: value for name, value in env.items() if name in always or os.environ.get(name) != value}
