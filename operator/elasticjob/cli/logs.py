"""`logs`: prints the workers' lines, and the job's changes of state to stderr."""

from collections.abc import Iterable

import click

from elasticjob.api.job import ElasticJob
from elasticjob.api.status import Status
from elasticjob.api.terms import ConditionType
from elasticjob.cli.printing import plain
from elasticjob.client.logs import LogLine


def show(items: Iterable[LogLine | ElasticJob], labelled: bool) -> Status | None:
    """Prints the log lines and the job's changes of state, and returns the last status among the items."""
    status, news = None, ""
    for item in items:
        if isinstance(item, LogLine):
            label = f"[{'-'.join(item.pod.split('-')[-2:])}] " if labelled else ""
            click.echo(label + plain(item.text))
        elif (latest := _news(status := item.status)) != news:
            click.echo(news := latest, err=True)
    return status


def _news(status: Status) -> str:
    condition = (
        status.condition(ConditionType.FAILED)
        or status.condition(ConditionType.SUCCEEDED)
        or status.condition(ConditionType.RUNNING)
    )
    return plain(f"{status.state.value}: {condition.message if condition else 'Waiting for the operator.'}")
