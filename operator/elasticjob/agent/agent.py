"""PyTorch's `LocalElasticAgent`, with the operator deciding when workers stop and start.

The base class still starts the workers, with its environment, logs, events and metrics. What is replaced is
its loop, which restarts by itself and can stop workers in only one way.
"""

import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.distributed.elastic.agent.server import RunResult, Worker, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.metrics import put_metric
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import RendezvousClosedError

from elasticjob.agent import reports
from elasticjob.agent.handler import Handler
from elasticjob.agent.workers import Workers
from elasticjob.rendezvous.v3.protocol import MAX_TEXT, Outcome, Result

log = logging.getLogger(__name__)

_ORDER_PATIENCE = 2  # a signalled agent waits this long for the operator to stop all ranks together
_PROGRESS_SECONDS = 1
_DUMP_SECONDS = 1


class Agent(LocalElasticAgent):
    def __init__(self, spec: WorkerSpec, handler: Handler, workers: Workers, **options: Any) -> None:
        super().__init__(spec, **options)
        self._handler, self._workers = handler, workers
        self._signal: signal.Signals | None = None
        self._steps_reported = (0, 0.0)

    def on_signal(self, number: int, frame: object) -> None:
        self._signal = signal.Signals(number)
        self._handler.set_closed()

    def _invoke_run(self, role: str = "default") -> RunResult:
        result = None
        with suppress(RendezvousClosedError):
            while True:
                self._initialize_workers(self._worker_group)
                result = self._supervise()
        if self._signal is None and result:
            return result
        self._handler.report_leaving()
        if result and result.is_failed():
            return result  # the job has failed, and torchrun's summary of why should end the log
        assert self._signal
        raise SignalException(f"Process {os.getpid()} got signal: {self._signal}", self._signal)

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        """From the round alone. The base class asks the others, and would wait for one that has frozen."""
        members = self._handler.round.members
        before, everyone = Counter[str](), Counter[str]()
        for rank, (_, procs, role) in enumerate(members):
            everyone[role] += procs
            before[role] += procs if rank < group_rank else 0
        return [
            Worker(local, before.total() + local, before[spec.role] + local, everyone.total(), everyone[spec.role])
            for local in range(spec.local_world_size)
        ]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        order = self._handler.round
        # The budget is the job's. Scripts read it as TORCHELASTIC_RESTART_COUNT and _MAX_RESTARTS.
        worker_group.spec.max_restarts = order.max_restarts
        self._remaining_restarts = order.max_restarts - order.restarts
        log.info("Round %d (%s): node %s of %d", order.number, order.cause, worker_group.group_rank, len(order.members))
        self._steps_reported = (0, 0.0)
        with self._workers.starting():
            pids: dict[int, Any] = super()._start_workers(worker_group)
        self._workers.follow(pids)
        return pids

    def _supervise(self) -> RunResult | None:
        """Sees one round through, and reports on it. Returns a result if the workers ended by themselves."""
        handler, workers, group = self._handler, self._workers, self._worker_group
        self._wait(
            lambda: workers.all_exited or workers.first_failure is not None or handler.stop_order() or self._signal
        )

        run, outcome = None, Outcome(handler.round.number, "succeeded")
        if (failed := workers.first_failure) is not None:
            rank, code = group.workers[failed].global_rank, workers.exit_code(failed)
            workers.kill()
            run = self._monitor_workers(group)
            text = workers.traceback(failed) or _recorded_error(run, rank)
            outcome = Outcome(outcome.round, "failed", rank, code if code >= 0 else 128 - code, text[-MAX_TEXT:])
        elif workers.all_exited:
            run = self._monitor_workers(group)
        else:
            outcome = Outcome(outcome.round, self._stop_as_told())

        group.state = run.state if run else WorkerState.STOPPED
        put_metric(f"workers.{group.spec.role}.{group.state.name.lower()}", 1)
        self._report_steps(now=True)
        self._stop_workers(group)
        log.info("Round %d: %s", outcome.round, outcome.result)
        handler.report(outcome)
        return run

    def _stop_as_told(self) -> Result:
        """Whatever the workers then exit with, it is neither success nor failure."""
        handler, workers = self._handler, self._workers
        if self._signal:
            handler.report_leaving()
            self._wait(lambda: handler.stop_order() or workers.all_exited, _ORDER_PATIENCE)
        order = handler.stop_order()
        if order in ("drain", None):
            workers.ask_to_stop(self._signal or signal.SIGTERM)
            self._wait(lambda: workers.all_exited or handler.stop_order() not in ("drain", None), handler.grace)
        elif order == "dump":
            log.warning("The job has made no progress. The workers' stacks follow.")
            workers.send(reports.DUMP_SIGNAL)
            self._wait(lambda: workers.all_exited, _DUMP_SECONDS)
        workers.kill()
        return "hung" if order == "dump" else "left" if self._signal else "stopped"

    def _wait(self, done: Callable[[], object], timeout: float = float("inf")) -> None:
        """An order, a signal or a worker's exit wakes this at once. The interval is for the reports."""
        spec, deadline = self._worker_group.spec, time.monotonic() + timeout
        while True:
            self._workers.poll()
            if done() or time.monotonic() >= deadline:
                return
            if self._signal:
                self._handler.report_leaving()
            if self._workers.any_succeeded:
                self._handler.report_finishing()
            self._report_steps()
            put_metric(f"workers.{spec.role}.remaining_restarts", self._remaining_restarts)
            put_metric(f"workers.{spec.role}.healthy", 1)
            self._handler.alarm.wait(max(0, min(spec.monitor_interval, _PROGRESS_SECONDS, deadline - time.monotonic())))

    def _report_steps(self, now: bool = False) -> None:
        reported, at = self._steps_reported
        due = now or time.monotonic() - at >= _PROGRESS_SECONDS
        if self._worker_group.group_rank == 0 and due and (steps := self._workers.steps) != reported:
            self._handler.report_steps(steps)
            self._steps_reported = steps, time.monotonic()


def _recorded_error(run: RunResult, rank: int) -> str:
    """What torchelastic's `@record` wrote, if the script uses it."""
    message = run.failures[rank].message if rank in run.failures else None
    return str(message["extraInfo"]["py_callstack"]) if isinstance(message, dict) else ""
