"""Merges the workers' logs into one stream, across rounds and replaced pods."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from elasticjob.api.job import ElasticJob
from elasticjob.api.model import Json
from elasticjob.api.spec import Launcher
from elasticjob.api.status import State, Status, Worker, WorkerState
from elasticjob.client.errors import ClientError
from elasticjob.client.kubectl import Kubectl, error_message

_MOST_PODS = 32  # each takes a kubectl process
_EARLIEST = datetime.min.replace(tzinfo=UTC)
# How long after a container's start its first line may come. The agent's launcher prints one at once.
_FIRST_LINE = {Launcher.MANAGED: timedelta(seconds=5), Launcher.TORCHRUN: timedelta(seconds=60)}
_TIMEOUT = "--request-timeout=20s"


class LogLine(NamedTuple):
    """One line of a pod's log, with the kubelet's time for it."""

    time: datetime
    pod: str
    text: str


class LogReader:
    """Reads one pod's log into `lines`. If it is started again, it continues where it stopped."""

    def __init__(self, kubectl: Kubectl, job: ElasticJob, pod: str, tail: int, lines: deque[LogLine]) -> None:
        self._kubectl, self._pod, self._tail, self._lines = kubectl, pod, tail, lines
        self._command = ["logs", pod, f"--container={job.spec.trainer['name']}", "--timestamps"]
        self._latest, self._thread = _EARLIEST, threading.Thread()
        self.error = self._told_error = ""
        self._job, self._has_checked_rotation = job, False

    def start(self, following: bool) -> None:
        if self._thread.is_alive():
            return
        where = (
            f"--since-time={self._latest:%Y-%m-%dT%H:%M:%SZ}" if self._latest > _EARLIEST else f"--tail={self._tail}"
        )
        self._process = self._kubectl.start(*self._command, where, "--follow" if following else _TIMEOUT)
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        self._thread.join()

    def warn_of_error(self) -> None:
        if self.error and self.error != self._told_error:
            self._told_error = self.error
            self._kubectl.warn(f"{self._pod}: {self.error}")

    def close(self) -> None:
        if self._thread.is_alive():
            self._process.kill()
            self.wait()

    def _read(self) -> None:
        with self._process as process:
            assert process.stdout
            assert process.stderr
            if not self._has_checked_rotation:
                self._has_checked_rotation = True
                self._warn_of_rotation()
            seen_until = self._latest
            for data in process.stdout:
                stamp, _, text = data.decode(errors="replace").rstrip("\r\n").partition(" ")
                with suppress(ValueError):  # the kubelet's own error messages have no timestamp
                    if (time := datetime.fromisoformat(stamp)) > seen_until:
                        self._latest = time
                        self._lines.append(LogLine(time, self._pod, text.rpartition("\r")[2]))  # a progress bar's end
            self.error = error_message(process.stderr.read())

    def _warn_of_rotation(self) -> None:
        """Warns if the start of the log is missing. The kubelet serves only the newest file of a rotated log.

        It does not say that there were others, so this compares the first line's time with the container's start.
        """
        with suppress(ClientError, ValueError):  # the reading itself reports what is wrong
            started = _start_of(self._kubectl.get_pod(self._pod, _TIMEOUT), self._job.spec.trainer["name"])
            stamp = self._kubectl.output(*self._command, "--limit-bytes=64", _TIMEOUT).partition(b" ")[0].decode()
            has_joined = any(worker.name == self._pod and worker.joined for worker in self._job.status.workers)
            if started and not stamp and (has_joined or self._job.status.completion_time):
                what = "no line of its log"
            elif started and datetime.fromisoformat(stamp) - started > _FIRST_LINE[self._job.spec.launcher]:
                what = f"its log only from {datetime.fromisoformat(stamp):%Y-%m-%d %H:%M:%S %Z} on"
            else:
                return
            self._kubectl.warn(
                f"{self._pod}: the kubelet has {what}. Unless the pod was silent, the log was rotated, and earlier "
                "lines are only on its machine or in the cluster's log store."
            )


class RankHistory:
    """Tracks which pod has had a rank since when, so that `--rank` can follow it from round to round."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._periods: list[tuple[datetime, str | None]] = []
        self._first_look_done = False  # the pod that has the rank at first is shown from its start

    def update(self, status: Status) -> None:
        pod = next((worker.name for worker in status.workers if worker.rank == self._rank), None)
        # A pod that is leaving keeps the rank until the next round, so that its last lines are shown.
        if (pod or status.open_round) and pod != (self._periods[-1][1] if self._periods else None):
            self._periods.append((status.history[-1].start_time if self._first_look_done else _EARLIEST, pod))
        self._first_look_done |= bool(status.round)

    def includes(self, line: LogLine) -> bool:
        """Whether that line's pod had the rank when it was written."""
        return line.pod == next((pod for since, pod in reversed(self._periods) if since <= line.time), None)


def read(kubectl: Kubectl, name: str, rank: int | None, tail: int) -> list[LogLine]:
    """Returns the logs as they are now, merged by time."""
    job, lines = ElasticJob.model_validate(kubectl.get_jobs(name)), deque[LogLine]()
    readers = {pod: LogReader(kubectl, job, pod, tail, lines) for pod in _pods(job.status, rank)}
    if len(readers) > _MOST_PODS:
        raise ClientError(f"{len(readers)} workers are more than {_MOST_PODS} to read at once; use --rank")
    if not readers:
        missing = "no worker has started" if rank is None else f"no node has rank {rank}"
        raise ClientError(f"{missing}; {name} is {job.status.state.value}, with {job.status.nodes} training")
    for reader in readers.values():
        reader.start(following=False)
    for reader in readers.values():
        reader.wait()
        reader.warn_of_error()
    if all(reader.error for reader in readers.values()):
        raise ClientError("no log could be read")
    return sorted(lines, key=lambda line: line.time)


def follow(kubectl: Kubectl, name: str, rank: int | None = None, tail: int = -1) -> Iterator[LogLine | ElasticJob]:
    """Yields log lines until the job ends. It also yields the job itself each second, and once more at the end."""
    readers: dict[str, LogReader] = {}
    lines, ranks = deque[LogLine](), None if rank is None else RankHistory(rank)

    def take(count: int) -> list[LogLine]:
        taken = sorted((lines.popleft() for _ in range(count)), key=lambda line: line.time)
        return [line for line in taken if ranks is None or ranks.includes(line)]

    # A status filters only the lines that arrived before it was fetched: a round is in the status before it begins.
    judgeable = 0
    with ExitStack() as stack:
        for body in kubectl.poll_jobs(name):
            job = ElasticJob.model_validate(body)
            if rank is not None and rank >= job.spec.max_nodes:
                raise ClientError(f"no node can have rank {rank}: maxNodes is {job.spec.max_nodes}")
            if ranks:
                ranks.update(job.status)
            yield from take(judgeable)
            ended = job.status.completion_time is not None
            if rank is None and len(_pods(job.status, rank)) > _MOST_PODS:
                kubectl.warn(f"more than {_MOST_PODS} workers are too many to read at once, so this follows rank 0")
                yield from take(len(lines))
                stack.close()
                yield from follow(kubectl, name, rank=0, tail=0 if readers else tail)
                return
            for pod in _pods(job.status, rank):
                if pod not in readers:
                    readers[pod] = stack.enter_context(closing(LogReader(kubectl, job, pod, tail, lines)))
                if ended:
                    readers[pod].close()
                readers[pod].warn_of_error()
                readers[pod].start(following=not ended)
            if not ended:
                yield job
            tail, judgeable = -1, len(lines)
        for pod in _pods(job.status, rank):
            readers[pod].wait()
            readers[pod].warn_of_error()
    yield from take(len(lines))
    yield job


def _start_of(pod: Json, container: str) -> datetime | None:
    states = (each["state"] for each in pod["status"].get("containerStatuses", ()) if each["name"] == container)
    started = next((detail.get("startedAt") for state in states for detail in state.values()), None)
    return datetime.fromisoformat(started) if started else None


def _pods(status: Status, rank: int | None) -> list[str]:
    def has_log(worker: Worker) -> bool:
        return worker.rank == rank if rank is not None else worker.joined or worker.state is WorkerState.STARTING

    pods = [worker.name for worker in status.workers if has_log(worker)]
    failed = status.last_failure and status.last_failure.pod_name
    is_news = status.state in (State.PENDING, State.RECOVERING, State.FAILED)
    if failed and is_news and rank is None and failed not in pods:
        pods.append(failed)
    return pods
