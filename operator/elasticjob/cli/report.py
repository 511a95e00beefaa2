"""Formats a job's status for the terminal. It is readable without colour, and fits 80 columns."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from elasticjob.api import goodput
from elasticjob.api.job import ElasticJob
from elasticjob.api.status import Failure, ResizeMode, State, Status, Worker
from elasticjob.api.terms import ConditionType, Reason
from elasticjob.cli import advice
from elasticjob.cli.printing import plain

_COLOURS = {State.RUNNING: "green", State.SUCCEEDED: "green", State.FAILED: "red", State.SUSPENDED: "blue"}
_BAR = 20
_MOST_MEMBERS, _MOST_ROUNDS = 16, 10
_OPERATOR_TIMEOUT = 5
# The most serious first. A job that trains may still lack its etcd, or some nodes.
_SIGNS_OF_TROUBLE = (
    (ConditionType.STALLED, "True"),
    (ConditionType.ADMITTED, "False"),
    (ConditionType.SUSPENDED, "True"),
    (ConditionType.RECONCILING, "True"),
    (ConditionType.PROGRESSING, "False"),
    (ConditionType.RENDEZVOUS_READY, "False"),
    (ConditionType.DEGRADED, "True"),
)
_WARNINGS = (
    ConditionType.CHECKPOINTS_FAILING,
    ConditionType.STATE_DIFFERS,
    ConditionType.SETTINGS_CHANGED,
    ConditionType.PODS_OUTDATED,
    ConditionType.AGENT_OUTDATED,
)


def of_job(job: ElasticJob, now: datetime, ascii_only: bool = False) -> RenderableType:
    """Returns the page that `status NAME` shows."""
    status = job.status
    title = Text.assemble((f"{job.metadata.namespace}/{job.metadata.name}", "bold"), "  ", state_of(status))
    parts: list[RenderableType] = [title, _fields([*summary(job, now, ascii_only)])]
    if troubles := [*diagnosis(job, now)]:
        parts += ["", _fields(troubles)]
    if status.workers:
        parts += ["", *_members(status)]
    if status.history:
        parts += ["", _rounds(job, now)]
    if status.last_failure:
        parts += ["", *_failure(status.last_failure, now)]
    return Group(*parts)


def of_jobs(jobs: Sequence[ElasticJob], now: datetime, with_namespace: bool) -> RenderableType:
    """Returns the table that `status` shows without a name."""

    def row(job: ElasticJob) -> list[object]:
        progress, share = job.status.progress, goodput.time_spent(job, now).goodput
        steps = progress and (f"{progress.step}/{progress.total}" if progress.total else progress.step)
        nodes, percent = f"{job.status.nodes}/{_wanted(job)}", None if share is None else f"{share:.0%}"
        return [job.metadata.namespace, job.metadata.name, state_of(job.status), nodes, steps, percent][first:]

    first = 0 if with_namespace else 1
    return table(["NAMESPACE", "NAME", "STATE", "NODES", "STEP", "GOODPUT"][first:], map(row, jobs))


def duration(seconds: float) -> str:
    """Formats a duration in a few characters, as in 0.2s, 4m55s or 2d7h."""
    seconds = max(0, seconds)
    if seconds < 10:
        return f"{seconds:.1f}s"
    (hours, minutes), rest = divmod(round(seconds) // 60, 60), round(seconds) % 60
    if hours >= 48:
        return f"{hours // 24}d{hours % 24}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def summary(job: ElasticJob, now: datetime, ascii_only: bool) -> Iterator[tuple[str, str]]:
    """Yields the job's main figures, each with its label."""
    spec, status = job.spec, job.status
    if status.start_time and status.completion_time:
        took = duration((status.completion_time - status.start_time).total_seconds())
        yield "Ended", f"{_ago(status.completion_time, now)}, after {took}"
    else:
        if status.start_time:
            yield "Started", _ago(status.start_time, now)
        yield "Nodes", f"{status.nodes} training, {_wanted(job)} wanted, {spec.fewest_nodes} needed"
    if (queue := status.queue) and not status.completion_time:
        yield "Queue", f"{queue.name}, {'admitted' if queue.admitted else 'waiting'}"
    if coming := status.next_round:
        stage = f"preparing {len(coming.members)} nodes" if coming.members else "waiting for a replacement"
        yield "Next round", f"{coming.round} ({coming.cause}), {stage} since {_ago(coming.since, now)}"
    if status.framework:
        as_one_run = "restarted as the same run, for its FSDP" if status.resized_by == "Restart" else "resized in place"
        is_same_run = status.resize_mode == ResizeMode.SAME_RUN
        yield "Framework", f"{status.framework}, {as_one_run if is_same_run else 'restarted at each change'}"
    if status.resize_mode:
        yield "Resizing", _resize_mode(status)
    if status.progress:
        yield "Progress", _progress(status, ascii_only)
    if status.progress and status.progress.loss is not None:
        yield "Loss", f"{status.progress.loss:g}"
    if saved := status.checkpoint:
        yield "Checkpoint", f"step {saved.step:,}, {_ago(saved.time, now)}, {saved.path}"
    spent = goodput.time_spent(job, now)
    if spent.goodput is not None:
        yield (
            "Goodput",
            f"{spent.goodput:.1%}, lost {duration(spent.stall_seconds)} of {duration(spent.active_seconds)}",
        )
    if (used := status.efficiency) and used.share_of_node_time is not None:
        pace = f"{used.share_of_full_pace:.1%} of the full size's pace"
        yield "Efficiency", f"{used.share_of_node_time:.1%} of its node time, at {pace}"
    yield "Failures", f"{status.failures}, with a backoffLimit of {spec.failure_policy.backoff_limit}"
    yield "Evictions", str(status.evictions)
    if skipped := status.skipped_steps:
        yield (
            "Skipped",
            f"{skipped.count:,} of its steps, the latest being step {skipped.latest[-1]:,}",
        )
    for fault in status.node_faults or ():
        yield "Faulty", f"{_ago(fault.time, now)}: {fault.message}"


def _resize_mode(status: Status) -> str:
    """Describes the resize mode, the sizes that it allows, and the Resizable condition if the job has it."""
    full = f"{status.full_nodes} node{'s' * (status.full_nodes != 1)}"
    if status.resize_mode == ResizeMode.HELD or status.waits_for_full_size:
        sizes = f"trains only on {full}"
    elif status.resize_mode == ResizeMode.SAME_RUN:
        sizes = f"the run of {full} at any size"
    else:
        sizes = "the script sees each round's size"
    resizable = status.condition(ConditionType.RESIZABLE)
    return f"{status.resize_mode}, {sizes}" + (f" (Resizable={resizable.status})" if resizable else "")


def _progress(status: Status, ascii_only: bool) -> str:
    assert status.progress is not None
    step, total = status.progress.step, status.progress.total
    pace = status.steps_per_second if status.state is State.RUNNING else None
    if not total:  # only a job that resizes in place knows it
        return f"step {step:,}" + ("" if pace is None else f", at {pace:g} a second")
    filled, (done, ahead) = _BAR * min(step, total) // total, "#." if ascii_only else "█░"
    left = f", {duration((total - step) / pace)} left" if pace and step < total else ""
    return f"{done * filled}{ahead * (_BAR - filled)} {100 * step // total}%, step {step:,} of {total:,}{left}"


def diagnosis(job: ElasticJob, now: datetime) -> Iterator[tuple[str, str]]:
    """Yields labelled lines that say why the job is not training as wanted, and what to do. A healthy job has none."""
    status, created = job.status, job.metadata.creation_timestamp or now
    if status.observed_generation != job.metadata.generation:
        if status.conditions or (now - created).total_seconds() > _OPERATOR_TIMEOUT:
            yield "Why", "The operator has not answered the latest spec yet."
            yield "What to do", advice.NO_OPERATOR
        return
    signs = [] if status.state is State.SUCCEEDED else _SIGNS_OF_TROUBLE
    troubles = [found for kind, value in signs if (found := status.condition(kind)) and found.status == value]
    held = [found for found in status.conditions if (found.type, found.status) == (ConditionType.RESIZABLE, "False")]
    for condition in [*troubles[:1], *held, *filter(None, map(status.condition, _WARNINGS))]:
        yield "Why" if condition in troubles else "Warning", f"{condition.reason}: {condition.message}"
        yield "What to do", advice.for_reason(condition.reason)
    for suspect in status.suspects or ():
        yield "Suspect", f"{suspect.reason}: pod {suspect.pod_name} on {suspect.node_name}. {suspect.message}"
    if any(suspect.reason == Reason.SLOW for suspect in status.suspects or ()):
        yield "What to do", advice.for_reason(Reason.SLOW)


def _members(status: Status) -> Iterator[RenderableType]:
    workers = [*status.ranked_workers, *(worker for worker in status.workers if worker.rank is None)]
    rows = ([worker.rank, worker.name, worker.node_name, _worker_state(worker)] for worker in workers[:_MOST_MEMBERS])
    yield table(["RANK", "POD", "NODE", "STATE"], rows)
    if len(workers) > _MOST_MEMBERS:
        yield f"and {len(workers) - _MOST_MEMBERS} more; -o yaml has them all"


def _worker_state(worker: Worker) -> str:
    state = "Set aside" if worker.set_aside else "Leaving" if worker.leaving else worker.state.value
    return state + (", surplus" if worker.surplus else "")


def _rounds(job: ElasticJob, now: datetime) -> Table:
    shown = job.status.history[-_MOST_ROUNDS:]
    headers = ["ROUND", "STARTED", "LASTED", "NODES", "CAUSE", "STALL", "STEPS LOST"]
    if any(entry.global_batch for entry in shown):
        headers.append("BATCH")
    rows = (
        [
            entry.round,
            _ago(entry.start_time, now),
            duration(((entry.end_time or now) - entry.start_time).total_seconds()),
            entry.nodes,
            entry.cause,
            None if entry.cause == "Started" else duration(goodput.stall_before(entry, job.spec)),
            entry.steps_lost,
            entry.global_batch,
        ][: len(headers)]
        for entry in shown
    )
    return table(headers, rows)


def _failure(failure: Failure, now: datetime) -> Iterator[RenderableType]:
    facts = {"global rank": failure.rank, "pod": failure.pod_name, "node": failure.node_name}
    known = [f"{name} {value}" for name, value in facts.items() if value is not None]
    when = [_ago(failure.time, now)] if failure.time else []
    yield Text.assemble(("Last failure", "bold"), "  ", plain(", ".join(when + known)))
    yield _fields([("", failure.message)], width=0)


def _fields(pairs: Iterable[tuple[str, str]], width: int = 10) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", min_width=width, no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in pairs:
        grid.add_row(name, Text(plain(value)))
    return grid


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(box=None, pad_edge=False)
    for header in headers:
        made.add_column(header, overflow="fold")
    for row in rows:
        made.add_row(*(c if isinstance(c, Text) else Text("-" if c is None else plain(str(c))) for c in row))
    return made


def state_of(status: Status) -> Text:
    if status.is_hung:
        return Text(f"{status.state.value}, but hung", "red")
    return Text(status.state.value, _COLOURS.get(status.state, "yellow"))


def _wanted(job: ElasticJob) -> int:
    return job.spec.size_with(job.spec.wanted_nodes)


def _ago(moment: datetime, now: datetime) -> str:
    return f"{duration((now - moment).total_seconds())} ago"
