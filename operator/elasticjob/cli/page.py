"""`report`: a job's whole run as one HTML page, from its status alone. `page.html` is the template."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import zip_longest
from typing import NamedTuple

import jinja2

from elasticjob.api import goodput
from elasticjob.api.job import ElasticJob
from elasticjob.api.status import Round
from elasticjob.api.terms import Verdict
from elasticjob.cli import findings, report
from elasticjob.cli.printing import plain
from elasticjob.rehearsal.result import Result

Point = tuple[datetime, int]


class Incident(NamedTuple):
    """A change of round or a hang, with its cost."""

    time: datetime
    kind: str
    detail: str
    seconds: float | None
    steps_lost: int | None = None


def of_job(job: ElasticJob, now: datetime, rehearsal: Result | None = None) -> str:
    """Renders the job as a self-contained HTML page with no JavaScript. All text from the job is escaped."""
    status, now = job.status, job.status.completion_time or now
    start = status.history[0].start_time if status.history else now
    end = max([now, *filter(None, (entry.end_time for entry in status.history))])
    seconds = max(1.0, (end - start).total_seconds())
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "duration": report.duration,
        "plain": plain,
        "x": lambda time: f"{100 * max(0, (time - start).total_seconds()) / seconds:.2f}%",
    }
    return environment.get_template("page.html").render(
        job=job,
        status=status,
        state=findings.conclusion(rehearsal) if rehearsal else report.state_of(status).plain,
        rehearsal=rehearsal,
        wording=findings,
        facts=[] if rehearsal else [*report.summary(job, now, ascii_only=False), *report.diagnosis(job, now)],
        start=start,
        end=end,
        seconds=seconds,
        points=[*_steps_over_time(job, now)],
        losses=_loss_curve(job),
        shares=_where_the_time_went(job, now),
        incidents=sorted(_incidents(job, now), key=lambda incident: incident.time),
    )


def _steps_over_time(job: ElasticJob, now: datetime) -> Iterator[Point]:
    """Yields the points of the chart of steps over time: each round's first and last step, and its latest hangs."""
    status = job.status
    for entry in status.history:
        if entry.first_step_time and entry.first_step is not None:
            yield entry.first_step_time, entry.first_step
        for hang in entry.hangs or ():
            if hang.seconds:
                yield hang.time, hang.step
                yield hang.time + timedelta(seconds=hang.seconds), hang.step
        if entry.last_step_time and entry.last_step is not None:
            yield entry.last_step_time, entry.last_step
            if following := next((e.first_step_time for e in status.history if _follows(e, entry)), None):
                yield following, entry.last_step
    if status.progress:
        yield status.progress.time, status.progress.step
        if status.stalled_since:
            yield now, status.progress.step


def _loss_curve(job: ElasticJob) -> list[tuple[int, float]]:
    """Returns the history of the loss by step, with the latest one."""
    if not (progress := job.status.progress) or not (history := progress.loss_history):
        return []
    latest = {} if progress.loss is None else {progress.step: progress.loss}
    return sorted((dict(zip(history.steps, history.losses, strict=False)) | latest).items())


def _follows(entry: Round, earlier: Round) -> bool:
    return entry.round > earlier.round and entry.first_step_time is not None


def _where_the_time_went(job: ElasticJob, now: datetime) -> dict[str, float]:
    spent, history = goodput.time_spent(job, now), job.status.history
    hung = sum(entry.hung_seconds or 0 for entry in history) + (_open_hang(job, now) or 0)
    repeated = sum(entry.lost_work_seconds or 0 for entry in history)
    return {
        "Training": max(0, spent.active_seconds - spent.stall_seconds),
        "Changes and failures": max(0, spent.stall_seconds - hung - repeated),
        "Hangs": hung,
        "Repeated steps": repeated,
    }


def _open_hang(job: ElasticJob, now: datetime) -> float | None:
    status = job.status
    is_hung = status.open_round and status.round_has_stepped
    return (now - status.stalled_since).total_seconds() if is_hung and status.stalled_since else None


def _incidents(job: ElasticJob, now: datetime) -> Iterator[Incident]:
    history = job.status.history
    for entry, following in zip_longest(history, history[1:]):
        for hang in entry.hangs or ():
            # A hang that ended with its round is counted in the stall that followed.
            seconds = hang.seconds or (None if following else _open_hang(job, now))
            yield Incident(hang.time, "Hung", hang.message, seconds)
        if entry.end_time and entry.verdict and entry.verdict != Verdict.SUCCEEDED:
            incident = Incident(entry.end_time, entry.verdict, entry.detail or "", None)
            if following:
                cost = goodput.stall_before(following, job.spec) + (following.lost_work_seconds or 0)
                incident = incident._replace(seconds=cost, steps_lost=following.steps_lost)
            yield incident
