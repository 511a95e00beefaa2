"""Finds the cause of a failure in what the pods printed. That text is untrusted, and only ever quoted."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from elasticjob.api.status import Failure, Worker
from elasticjob.controller.rules.job.snapshot import Exit
from elasticjob.protocol.records import Outcome

_TAIL_LINES = 12
_MAX_LINE = 300

_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|Interrupt|StateLost)\b.*)")
_RANK = re.compile(r"^\[rank(\d{1,7})\]: ")
_WORKER_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,4})")
_LAUNCHER_LINE = re.compile(r"^[EWI]\d{4} \d\d:\d\d:\d\d")
_RENDEZVOUS_ERROR = re.compile(r"Rendezvous(Connection|Closed|State)Error|etcd\.Etcd\w*(Exception|Failed)")
_REFUSAL = re.compile(r"^elasticjob: (Unsupported(?:Python|Torch|Launcher)|TorchMissing): (.+)", re.MULTILINE)
_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|ncclRemoteError|DistNetworkError|connectFullMesh failed"
)


def headline(log: str) -> str:
    """The last exception in a log, or else its last line."""
    lines = _lines(log)
    exceptions = [match[1] for line in lines if (match := _EXCEPTION.match(line))]
    return (exceptions or lines or [""])[-1]


def is_rendezvous_error(log: str) -> bool:
    """Whether torchrun died because it could not use etcd."""
    return bool(_RENDEZVOUS_ERROR.search(headline(log)))


def refusal(log: str) -> tuple[str, str] | None:
    """The reason and the message, if the agent said that it can't run in this pod."""
    match = _REFUSAL.search("\n".join(_lines(log)))
    return (match[1], match[2]) if match else None


def is_collateral(log: str) -> bool:
    """Whether a process died only because a peer had."""
    return bool(_BROKEN_CONNECTION.search(log))


def is_state_lost(failure: Failure) -> bool:
    return "elasticjob.StateLost: " in failure.message.partition("\n")[0]


def of_outcome(worker: Worker, outcome: Outcome) -> Failure:
    """The failure that an agent has reported."""
    code = outcome.exit_code
    signalled = f" (signal {code - 128})" if code and code > 128 and not outcome.traceback else ""
    return Failure(
        message=_message(f"exit code {code}{signalled}" if code else "could not start", outcome.traceback),
        pod_name=worker.name,
        node_name=worker.node_name,
        rank=outcome.rank,
        exit_code=code,
    )


def of_container(worker: Worker, exit_: Exit) -> Failure:
    """The failure of a container that ended by itself."""
    killed = exit_.code == 137  # then its last lines say nothing about why
    reason = exit_.reason if exit_.reason not in ("", "Error") else "killed" if killed else ""
    what = f"exit code {exit_.code} ({reason})" if reason else f"exit code {exit_.code}"
    return Failure(
        message=_message(what, "" if killed else exit_.message),
        pod_name=worker.name,
        node_name=worker.node_name,
        exit_code=exit_.code,
    )


@dataclass(frozen=True)
class _Report:
    """torchrun's note that one of its processes failed."""

    worker: Worker
    time: str
    exit_code: int
    local_rank: int
    log: str


def of_round(workers: Sequence[Worker], logs: Mapping[str, str], procs_per_node: int | None) -> Failure:
    """Under Torchrun, the first process to fail by itself. The logs' lines begin with the kubelet's timestamps."""
    reports = [report for worker in workers if (report := _last_report(worker, logs.get(worker.name, "")))]
    if not reports:
        return Failure(message="A training process failed, and torchrun restarted them all. See the pods' logs.")
    first = min(reports, key=lambda report: (is_collateral(report.log), report.time))
    code = first.exit_code if first.exit_code >= 0 else 128 - first.exit_code
    printed_ranks = [int(match[1]) for line in _lines(first.log) if (match := _RANK.match(line))]
    if procs_per_node and first.worker.rank is not None:
        rank: int | None = first.worker.rank * procs_per_node + first.local_rank
    else:
        rank = printed_ranks[-1] if printed_ranks else None
    signalled = f" (signal {-first.exit_code})" if first.exit_code < 0 else ""
    return Failure(
        message=_message(f"exit code {code}{signalled}", "" if signalled else first.log),
        pod_name=first.worker.name,
        node_name=first.worker.node_name,
        rank=rank,
        exit_code=code,
    )


def _last_report(worker: Worker, log: str) -> _Report | None:
    report = None
    output: list[str] = []
    for stamped in log.splitlines():
        time, _, line = stamped.partition(" ")
        if match := _WORKER_FAILED.search(line):
            report = _Report(worker, time, int(match[1]), int(match[2]), "\n".join(output))
            output = []
        elif not _LAUNCHER_LINE.match(line):
            output.append(line)
    return report


def _message(what: str, log: str) -> str:
    """A line that can stand alone, then the end of the log."""
    lines = _lines(log)
    if not lines:
        return what
    return "\n".join([f"{what}: {headline(log)}", *(lines[-_TAIL_LINES:] if len(lines) > 1 else [])])


def _lines(log: str) -> list[str]:
    lines = (line[:_MAX_LINE].rstrip() for line in log.splitlines())
    return ["".join(char if char.isprintable() else " " for char in line) for line in lines if line]
