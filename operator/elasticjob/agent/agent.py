"""Subclasses PyTorch's `LocalElasticAgent`, so that the operator decides when workers stop and start.

The base class still starts the workers, with its environment, logs, events and metrics. What is replaced is
its loop, which restarts by itself and can stop workers in only one way.
"""

import inspect
import logging
import math
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.distributed import HashStore
from torch.distributed.elastic.agent.server import RunResult, Worker, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.metrics import put_metric
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.rendezvous import RendezvousClosedError

from elasticjob.agent import outputs
from elasticjob.agent.diagnosis.observer import Observer
from elasticjob.agent.handler import Handler
from elasticjob.agent.processes.workers import Workers
from elasticjob.protocol import causes
from elasticjob.protocol.records import Checkpoint, Outcome, Result, Round

log = logging.getLogger(__name__)

_ORDER_TIMEOUT = 2  # how long a signalled agent waits for the operator to stop all ranks together
_SIBLING_TIMEOUT = 2  # a collective often fails before the process that broke it has exited
_LEAST_PAUSE_TIMEOUT = 5
_PROGRESS_SECONDS = 1
_CHECKPOINT_SECONDS = 5
_DUMP_SECONDS = 1
_LAST_REPORT_SECONDS = 2
_MOST_GRACE_TO_TRAIN = 0.8  # of the pod's grace period; the operator stops the pod sooner, unless it is down


class Agent(LocalElasticAgent):
    """Runs this node's workers through one round after another, and reports how each round ended."""

    def __init__(self, spec: WorkerSpec, handler: Handler, workers: Workers, pod_grace: float, **options: Any) -> None:
        super().__init__(spec, **options)
        self._handler, self._workers = handler, workers
        self._signal: signal.Signals | None = None
        self._pod_grace = pod_grace
        self._report_at = self._report_checkpoint_at = 0.0
        self._checkpoint: Checkpoint | None = None  # as last published
        self._started_at = time.time_ns()
        self._signalled_at = float("inf")
        self._may_start_ahead, self._has_shared_exchanges = True, False
        handler.wait_while_idle = self._wait_while_idle

    def on_signal(self, number: int, frame: object) -> None:
        """Notes that the pod is to stop. The main loop acts on it, because a signal handler can't do so safely."""
        self._signal = signal.Signals(number)
        self._signalled_at = min(self._signalled_at, time.monotonic())
        self._handler.set_closed()

    @property
    def _grace(self) -> float:
        """The seconds that workers have to stop.

        The pod's own grace period is fixed at creation, and may be shorter.
        """
        return min(self._handler.grace, self._pod_time_left)

    @property
    def _pod_time_left(self) -> float:
        """The time until the pod is killed, which is infinite until it has been told to stop."""
        return self._signalled_at + self._pod_grace - time.monotonic()

    def _invoke_run(self, role: str = "default") -> RunResult:
        result = None
        if order := self._handler.order_to_load_ahead():
            self._start_ahead(order, wait=True)
        with suppress(RendezvousClosedError):
            while True:
                self._initialize_workers(self._worker_group)
                result = self._supervise()
        if self._signal:
            self._handler.report_leaving()
        self._shut_down_workers()
        if self._signal is None and result:
            return result
        if result and result.is_failed():
            return result  # the job has failed, and torchrun's summary of why should end the log
        assert self._signal
        raise SignalException(f"Process {os.getpid()} got signal: {self._signal}", self._signal)

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        """Computes the ranks from the round's member list.

        The base class asks its peers, and would wait for a frozen one.
        """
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
        # Restarts are counted for the whole job. Scripts read TORCHELASTIC_RESTART_COUNT and _MAX_RESTARTS.
        worker_group.spec.max_restarts = order.max_restarts
        self._remaining_restarts = order.max_restarts - order.restarts
        log.info("Round %d (%s): node %s of %d", order.number, order.cause, worker_group.group_rank, len(order.members))
        self._report_at, self._may_start_ahead = 0.0, False
        self._has_shared_exchanges = False
        self._workers.learn_exchanges(self._handler.scripts_exchanges)
        with self._workers.starting(order):
            pids: dict[int, Any] = super()._start_workers(worker_group)
        readers = self._workers.readers(worker_group.workers[0].global_rank)
        self._observer = Observer(order, readers, self._workers.folder, self._handler.publish)
        return pids

    def _start_ahead(self, order: Round, wait: bool) -> None:
        """Starts the script before its round and lets it run up to its training, so that nobody waits while it loads.

        It runs as the second of two nodes, since rank 0 often has extra work. A failure is ignored, because it will
        recur in a round.
        """
        group: Any = self._worker_group
        workers, procs = self._workers, group.spec.local_world_size
        group.store, group.group_rank, group.group_world_size = HashStore(), 1, 2
        group.master_addr, group.master_port = "localhost", 0
        group.workers = [Worker(local, procs + local, procs + local, 2 * procs, 2 * procs) for local in range(procs)]
        log.info("The job resizes in place, so the script starts ahead of its round.")
        self._may_start_ahead = False
        workers.learn_exchanges(self._handler.scripts_exchanges)
        with workers.starting(order, is_ahead=True):
            super()._start_workers(group)
        self._wait(lambda: workers.stopped or self._signal or not wait)
        workers.end_round(all_stay=not wait)
        self._close_round(group)

    def _supervise(self) -> RunResult | None:
        """Monitors the workers until the round ends, and reports the outcome.

        Returns a result if the round ended because workers exited.
        """
        handler, workers, group = self._handler, self._workers, self._worker_group

        def is_over() -> object:
            return workers.stopped or workers.first_failure is not None or handler.stop_order() or self._signal

        self._watch(lambda: is_over() or workers.fault)
        if workers.first_failure is None and handler.switch():
            workers.end_round(all_stay=True)
            self._observer.close()
            self._close_round(group)
            return None
        handler.probe_now()  # a closed connection may mean that a peer's agent is gone too
        self._watch(is_over, _SIBLING_TIMEOUT)
        result: Result = "stopped"
        if workers.first_failure is not None or workers.fault:
            self._abort()
        else:
            result = "succeeded" if workers.all_exited else self._stop_as_told()
        run, outcome = None, Outcome(handler.round.number, result)
        if result == "succeeded" and workers.outputs:
            outcome = self._upload_outputs()
        workers.end_round()
        self._observer.close()

        if outcome.result == "succeeded":
            run = self._monitor_workers(group)
        elif result == "stopped" and (failed := workers.first_failure) is not None:
            run, rank = self._monitor_workers(group), group.workers[failed].global_rank
            cause, text = workers.error(failed)
            text = text or causes.shorten(_recorded_error(run, rank).splitlines(keepends=True))
            outcome = Outcome(outcome.round, "failed", rank, workers.exit_code(failed), text, cause=cause or causes.OWN)
        elif result == "stopped" and (paused := workers.fault):
            own, fault = group.workers[paused[0]].global_rank, paused[1]
            outcome = Outcome(outcome.round, "failed", own, 1, fault.message, cause=fault.cause)
            if fault.step is not None:
                outcome = replace(outcome, rank=fault.rank, step=fault.step, sources=tuple(fault.sources))
            what = "A collective failed" if fault.step is None else "The round has ended"
            log.warning("%s on rank %d: %s", what, own, fault.message.splitlines()[-1])
        if workers.first_clean_exit is not None:
            outcome = replace(outcome, exited_rank=group.workers[workers.first_clean_exit].global_rank)

        group.state = run.state if run else WorkerState.STOPPED
        put_metric(f"workers.{group.spec.role}.{group.state.name.lower()}", 1)
        self._report_progress(now=True)
        log.info("Round %d: %s", outcome.round, outcome.result)
        handler.report_state(workers.state)
        handler.report(outcome)
        self._close_round(group)
        return run

    def _stop_as_told(self) -> Result:
        """Stops the workers as the operator's order or the signal asks. Their exit codes after that are ignored."""
        handler, workers = self._handler, self._workers
        if self._let_finish():
            return "succeeded"
        if self._signal:
            handler.report_leaving()
            self._train_until_replaced()
            if workers.all_exited and workers.all_finishing:
                return "succeeded"
        order = handler.stop_order()
        if order in ("drain", None):
            # A worker that can pause needs the rest of the grace period to leave its step and checkpoint.
            grace = self._grace / 3 if workers.any_can_pause else self._grace
            workers.ask_to_stop(self._signal or signal.SIGTERM)
            self._watch(lambda: workers.stopped or handler.stop_order() not in ("drain", None), grace)
            if workers.all_done and self._let_finish() and not self._signal:  # they had got past their last commit
                return "succeeded"
        elif order == "dump":
            log.warning("The job has made no progress. The workers' stacks follow.")
            self._observer.report_places()
            workers.dump_stacks()
            self._wait(lambda: workers.all_exited, _DUMP_SECONDS)
        self._abort()
        return "hung" if order == "dump" else "left" if self._signal else "stopped"

    def _train_until_replaced(self) -> None:
        """Keeps training after a signal, until the operator orders a stop.

        It waits briefly, or longer if the operator has announced a next round.
        """
        handler, workers = self._handler, self._workers

        def is_over() -> object:
            return handler.stop_order() or workers.stopped or workers.first_failure is not None

        workers.tell("signalled")
        self._watch(is_over, _ORDER_TIMEOUT)
        longest = _MOST_GRACE_TO_TRAIN * self._pod_grace if workers.any_can_pause else self._pod_grace - handler.grace
        self._watch(lambda: is_over() or not handler.next_round, self._signalled_at + longest - time.monotonic())

    def _let_finish(self) -> bool:
        """Lets workers that have finished training exit, instead of draining them. Returns whether all exit with 0."""
        workers = self._workers

        def may_finish() -> bool:
            return workers.all_finishing and self._handler.stop_order() == "drain" and not self._signal

        self._watch(lambda: workers.all_exited or not may_finish(), self._grace)
        return workers.all_exited and workers.all_finishing

    def _abort(self) -> None:
        """Aborts the round: kills ordinary workers, and waits for those that use the library to pause."""
        workers = self._workers
        workers.abort()
        began = time.monotonic()
        self._wait_for_pauses()
        if workers.any_can_pause:
            waited = time.monotonic() - began
            log.warning("A worker has not left its step within %d s, and will be restarted from here:", waited)
            workers.dump_stacks()
            self._wait(lambda: workers.stopped, _DUMP_SECONDS)

    def _wait_for_pauses(self) -> None:
        """Waits up to the grace period for the workers to pause.

        The deadline is extended while they may have the only copy of the state. Only the operator knows what other
        nodes have, so it ends that wait, with the order `dump`.
        """
        handler, workers = self._handler, self._workers
        grace_ends, cut_short = time.monotonic() + max(_LEAST_PAUSE_TIMEOUT, self._grace), math.inf

        def is_over() -> bool:
            nonlocal grace_ends, cut_short
            now, has_copy = time.monotonic(), workers.any_paused_holder and not workers.state.is_sharded
            if workers.any_busy_holder and not (has_copy or handler.is_left_behind):
                grace_ends = now + max(_LEAST_PAUSE_TIMEOUT, self._grace)
            if handler.stop_order() == "dump":
                cut_short = min(cut_short, now + _LEAST_PAUSE_TIMEOUT)
            if workers.any_paused_holder:  # it needs part of the pod's remaining time to save
                cut_short = min(cut_short, now + self._pod_time_left / 2)
            return not workers.any_can_pause or now >= min(grace_ends, cut_short)

        self._watch(is_over)

    def _close_round(self, group: WorkerGroup) -> None:
        """Lets torchelastic clean up. Some releases also shut the handler down, unless told that this is a restart."""
        stop: Any = self._stop_workers
        stop(group, **({"is_restart": True} if "is_restart" in inspect.signature(stop).parameters else {}))

    def _shut_down_workers(self) -> None:
        """Ends all workers. Those that have paused may be the last to hold the state, so they get time to save it."""
        self._workers.end_round()  # a spare's may still be loading
        handler, seconds = self._handler, self._grace - _LAST_REPORT_SECONDS
        is_unannounced = not (handler.stop_order() or handler.is_left_behind)
        self._workers.tell("leave", seconds=seconds, suspended=handler.is_suspended, unannounced=is_unannounced)
        has_until_the_end = self._workers.any_paused_holder and math.isfinite(self._pod_time_left)
        limit = self._pod_time_left if has_until_the_end else self._grace
        self._wait(lambda: self._workers.all_exited, max(_LEAST_PAUSE_TIMEOUT, limit))
        self._workers.kill_remaining()
        self._report_checkpoint(now=True)
        self._handler.report_state(self._workers.state)

    def _watch(self, done: Callable[[], object], timeout: float = float("inf")) -> None:
        """Waits like `_wait`, and publishes the round's progress and diagnostics meanwhile."""

        def report_unless_done() -> object:
            if self._signal:
                self._handler.report_leaving()
            if done():
                return True
            is_ending = self._workers.any_ending and not self._signal
            self._handler.report_finishing(is_ending or self._workers.any_finishing)
            self._handler.note_steps(self._workers.steps)
            self._report_progress()
            self._observer.poll()
            if (imports := self._workers.import_ahead()) and self._worker_group.group_rank == 0:
                self._handler.report_imports(imports)
            role = self._worker_group.spec.role
            put_metric(f"workers.{role}.remaining_restarts", self._remaining_restarts)
            put_metric(f"workers.{role}.healthy", 1)
            return False

        self._wait(report_unless_done, timeout)

    def _wait(self, done: Callable[[], object], timeout: float = float("inf")) -> None:
        """Waits until `done()` is true, or for the timeout.

        An order, a signal, or a worker's exit or message wakes this at once. The interval is only for the reports.
        """
        interval = min(self._worker_group.spec.monitor_interval, _PROGRESS_SECONDS)
        deadline = time.monotonic() + timeout
        self._workers.poll()
        while not done() and (left := deadline - time.monotonic()) > 0:
            self._wait_once(min(interval, left))

    def _wait_while_idle(self) -> None:
        """Waits for one event between rounds, after preloading the script or its imports if that is now possible.

        A spare that registered before the job's first step learns only later what to preload.
        """
        if self._may_start_ahead and (order := self._handler.order_to_load_ahead()):
            self._start_ahead(order, wait=False)
        self._workers.learn_imports(self._handler.scripts_imports())
        self._wait_once()

    def _follow_next_round(self) -> None:
        handler, workers, coming = self._handler, self._workers, self._handler.next_round
        place = handler.place_in(coming) if coming else None
        if place is None or (self._may_start_ahead and handler.order_to_load_ahead()):  # its workers are about to start
            coming = None
        if workers.preparation != (coming.preparation if coming else 0):
            workers.prepare(coming, place or 0)
        handler.report_preparation(workers.preparation, workers.is_prepared)

    def _wait_once(self, timeout: float | None = None) -> None:
        self._follow_next_round()
        self._handler.report_state(self._workers.state)
        self._handler.alarm.wait(timeout, also=self._workers.sockets)
        self._workers.poll()

    def _report_progress(self, now: bool = False) -> None:
        """Publishes any save, and the step about once a second. The library limits its own reports."""
        if saved := self._workers.saved:
            self._handler.publish(saved)
        self._report_checkpoint(now)
        progress = self._workers.progress(self._handler.round)
        if progress is None or self._worker_group.group_rank != 0:
            return
        if not self._has_shared_exchanges:  # before the progress, at which a spare begins to load
            self._has_shared_exchanges = True
            if exchanges := self._workers.exchanges:
                self._handler.report_exchanges(exchanges)
        if now or progress.in_place or time.monotonic() >= self._report_at:
            self._handler.publish(progress)
            self._report_at = time.monotonic() + _PROGRESS_SECONDS

    def _report_checkpoint(self, now: bool) -> None:
        """Publishes a new checkpoint, but not so often that a script which saves each step loads the API server."""
        if notice := self._workers.notice:
            self._handler.publish(notice)
        is_due = now or time.monotonic() >= self._report_checkpoint_at
        if is_due and (checkpoint := self._workers.checkpoint) and checkpoint != self._checkpoint:
            self._handler.publish(checkpoint)
            self._checkpoint, self._report_checkpoint_at = checkpoint, time.monotonic() + _CHECKPOINT_SECONDS

    def _upload_outputs(self) -> Outcome:
        """Uploads what a script that has succeeded has left in its output folders, and returns the round's outcome."""
        handler, workers, number = self._handler, self._workers, self._handler.round.number
        upload = outputs.start(workers.outputs, self._started_at, workers.note_upload_problem)
        upload.add_done_callback(lambda _: handler.alarm.ring())
        self._watch(lambda: upload.done() or self._signal or handler.stop_order() in ("abort", "dump"))
        if not upload.done():
            return Outcome(number, "left" if self._signal else "stopped")
        if error := upload.exception():
            rank = self._worker_group.workers[0].global_rank
            return Outcome(number, "failed", rank, 1, causes.traceback_of(error), cause=causes.OWN)
        return Outcome(number, "succeeded")


def _recorded_error(run: RunResult, rank: int) -> str:
    """Returns the traceback that torchelastic's `@record` wrote, or "" if the script does not use it."""
    message = run.failures[rank].message if rank in run.failures else None
    return str(message["extraInfo"]["py_callstack"]) if isinstance(message, dict) else ""
