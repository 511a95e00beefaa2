"""Finds the cause of a failure in an agent's outcome or a pod's log. That text is untrusted, so it is only quoted."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from elasticjob.api.status import Failure, Worker
from elasticjob.controller.planning.snapshot import Exit
from elasticjob.controller.planning.text import headline, lines_of
from elasticjob.protocol import causes as reported
from elasticjob.protocol.records import Outcome

_TAIL_LINES = 12

_RANK = re.compile(r"^\[rank(\d{1,7})\]: ")
_WORKER_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,4})")
_LAUNCHER_LINE = re.compile(r"^[EWI]\d{4} \d\d:\d\d:\d\d")
_REFUSAL = re.compile(r"^elasticjob: (Unsupported(?:Python|Torch|Launcher)|TorchMissing): (.+)", re.MULTILINE)


class CauseKind(Enum):
    """What sort of thing went wrong."""

    OWN = auto()  # a process or a container failed by itself
    PEER = auto()  # a collective failed, so the fault is probably another rank's
    STATE_LOST = auto()
    STATE_DIFFERS = auto()
    DID_NOT_RESUME = auto()
    CANNOT_RESUME = auto()
    SETTINGS_CHANGED = auto()
    NO_PROCESS_GROUP = auto()
    NOT_FINITE = auto()
    DRIFTED = auto()
    UNSUPPORTED = auto()  # the script would not give the same run at another size
    FRAMEWORK_FOUND = auto()
    NEEDS_FULL_SIZE = auto()
    EXITED_EARLY = auto()  # with 0, while other ranks still needed it
    RANK_ZERO_MOVED = auto()
    HANG = auto()
    NEVER_JOINED = auto()


_REPORTED_KINDS = {
    reported.PEER: CauseKind.PEER,
    reported.STATE_LOST: CauseKind.STATE_LOST,
    reported.STATE_DIFFERS: CauseKind.STATE_DIFFERS,
    reported.DID_NOT_RESUME: CauseKind.DID_NOT_RESUME,
    reported.CANNOT_RESUME: CauseKind.CANNOT_RESUME,
    reported.SETTINGS_CHANGED: CauseKind.SETTINGS_CHANGED,
    reported.NO_PROCESS_GROUP: CauseKind.NO_PROCESS_GROUP,
    reported.NOT_FINITE: CauseKind.NOT_FINITE,
    reported.DRIFTED: CauseKind.DRIFTED,
    reported.UNSUPPORTED: CauseKind.UNSUPPORTED,
    reported.FRAMEWORK_FOUND: CauseKind.FRAMEWORK_FOUND,
    reported.NEEDS_FULL_SIZE: CauseKind.NEEDS_FULL_SIZE,
    reported.RANK_ZERO_MOVED: CauseKind.RANK_ZERO_MOVED,
}


@dataclass(frozen=True)
class Cause:
    """A failure with its kind, for `policy.judge`."""

    kind: CauseKind
    failure: Failure
    step: int | None = None  # these two are as in `Outcome`
    sources: Sequence[str] = ()


def refusal(log: str) -> tuple[str, str] | None:
    """Returns the reason and the message if the agent logged that it can't run in this pod, or else None."""
    match = _REFUSAL.search("\n".join(lines_of(log)))
    return (match[1], match[2]) if match else None


def kind_of(outcome: Outcome) -> CauseKind:
    """Returns the kind of failure that an agent has reported."""
    return _REPORTED_KINDS.get(outcome.cause, CauseKind.OWN)


def of_worker(worker: Worker, kind: CauseKind, message: str) -> Cause:
    """Builds the cause of a failure that the operator itself has detected."""
    return Cause(kind, Failure(message=message, pod_name=worker.name, node_name=worker.node_name))


def of_outcome(worker: Worker, outcome: Outcome) -> Cause:
    """Builds the cause of a failure that an agent has reported."""
    code = outcome.exit_code
    signalled = f" (signal {code - 128})" if code and code > 128 and not outcome.traceback else ""
    failure = Failure(
        message=_message(f"exit code {code}{signalled}" if code else "could not start", outcome.traceback),
        pod_name=worker.name,
        node_name=worker.node_name,
        rank=outcome.rank,
        exit_code=code,
    )
    return Cause(kind_of(outcome), failure, outcome.step, outcome.sources)


def of_early_exit(worker: Worker, rank: int | None, peer: Outcome) -> Cause:
    """Builds the cause for a process that exited with 0 too soon. It has no traceback, so a peer's is quoted."""
    what = "exit code 0 while other ranks still needed it"
    lines = lines_of(peer.traceback)[-_TAIL_LINES:]
    message = "\n".join([what, "Another rank then failed:", *lines] if lines else [what])
    failure = Failure(message=message, pod_name=worker.name, node_name=worker.node_name, rank=rank, exit_code=0)
    return Cause(CauseKind.EXITED_EARLY, failure)


def of_container(worker: Worker, exit_: Exit) -> Cause:
    """Builds the cause for a container that exited by itself."""
    killed = exit_.code == 137  # then its last lines say nothing about why
    reason = exit_.reason if exit_.reason not in ("", "Error") else "killed" if killed else ""
    what = f"exit code {exit_.code} ({reason})" if reason else f"exit code {exit_.code}"
    failure = Failure(
        message=_message(what, "" if killed else exit_.message),
        pod_name=worker.name,
        node_name=worker.node_name,
        exit_code=exit_.code,
    )
    return Cause(CauseKind.OWN, failure)


@dataclass(frozen=True)
class _Report:
    """torchrun's note that one of its processes failed."""

    worker: Worker
    time: str
    exit_code: int
    local_rank: int
    log: str


def of_round(workers: Sequence[Worker], logs: Mapping[str, str], procs_per_node: int | None) -> Failure:
    """Finds the first process to fail by itself in a Torchrun job's logs, whose lines begin with kubelet timestamps."""
    reports = [report for worker in workers if (report := _last_report(worker, logs.get(worker.name, "")))]
    if not reports:
        return Failure(message="A training process failed, and torchrun restarted them all. See the pods' logs.")
    first = min(reports, key=lambda report: (_lost_a_peer(report.log), report.time))
    code = first.exit_code if first.exit_code >= 0 else 128 - first.exit_code
    printed_ranks = [int(match[1]) for line in lines_of(first.log) if (match := _RANK.match(line))]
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


def _lost_a_peer(log: str) -> bool:
    return bool(reported.BROKEN_CONNECTION.search(log))


def _message(what: str, log: str) -> str:
    """Builds a failure message: a one-line summary, followed by the end of the log."""
    lines = lines_of(log)
    if not lines:
        return what
    return "\n".join([f"{what}: {headline(log)}", *(lines[-_TAIL_LINES:] if len(lines) > 1 else [])])
