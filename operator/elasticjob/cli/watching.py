"""`status`: fetches, once or again and again, and puts the report on the screen."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

import click
from rich.console import Console, RenderableType
from rich.live import Live

from elasticjob.api.job import ElasticJob
from elasticjob.api.model import Json
from elasticjob.cli import report
from elasticjob.cli.kubectl import Kubectl, KubectlError
from elasticjob.cli.printing import print_objects, warn

POLL_SECONDS = 1


def poll(kubectl: Kubectl, *selection: str) -> Iterator[Json]:
    """Until the job has ended. Once it has been seen, an API server that is down is waited for."""
    body, complaint = kubectl.get_jobs(*selection), None
    while True:
        yield body
        if body.get("status", {}).get("completionTime"):
            return
        time.sleep(POLL_SECONDS)
        try:
            body, complaint = kubectl.get_jobs(*selection), None
        except KubectlError as error:
            if error.not_found:
                raise
            if error.message != complaint:
                warn(f"will retry: {error.message}")
            complaint = error.message


def show(kubectl: Kubectl, name: str | None, everywhere: bool, watch: bool, output: str | None) -> None:
    selection = [name] if name else ["--all-namespaces"] if everywhere else []
    bodies = poll(kubectl, *selection) if watch else iter([kubectl.get_jobs(*selection)])
    console = Console(markup=False, emoji=False, highlight=False)

    def render(body: Json) -> RenderableType:
        if name:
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
        elif name or body["items"]:
            console.print(render(body))
        else:
            click.echo("No ElasticJobs found.", err=True)
