"""`status`: puts a job or a List on the screen, once or each time that it changes."""

from collections.abc import Iterator
from datetime import UTC, datetime

import click
from rich.console import Console, RenderableType
from rich.live import Live

from elasticjob.api.job import ElasticJob
from elasticjob.api.model import Json
from elasticjob.cli import report
from elasticjob.cli.printing import print_objects


def show(bodies: Iterator[Json], everywhere: bool, watch: bool, output: str | None) -> None:
    """Prints each job or List that differs from the previous one. On a terminal, `watch` redraws it in place."""
    console = Console(markup=False, emoji=False, highlight=False)

    def render(body: Json) -> RenderableType:
        if "items" not in body:
            return report.of_job(ElasticJob.model_validate(body), datetime.now(UTC), console.options.ascii_only)
        return report.of_jobs([ElasticJob.model_validate(job) for job in body["items"]], datetime.now(UTC), everywhere)

    if watch and console.is_terminal and not console.is_dumb_terminal and not output:
        with Live(console=console, auto_refresh=False) as live:
            for body in bodies:
                live.update(render(body), refresh=True)
        return
    previous = None
    for body in bodies:
        if body == previous:
            continue
        if previous and output != "json":
            click.echo("---" if output else "")
        previous = body
        if output:
            print_objects([body], output)
        elif body.get("items") != []:
            console.print(render(body))
        else:
            click.echo("No ElasticJobs found.", err=True)
