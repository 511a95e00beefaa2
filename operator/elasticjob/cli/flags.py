"""The flags and arguments that several commands have."""

import functools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from elasticjob.cli.printing import warn
from elasticjob.client.errors import ClientError
from elasticjob.client.kubectl import Kubectl

Command = Callable[..., None]


class Parts(click.ParamType[tuple[str, ...]]):
    """A click parameter type that matches a value against a regular expression, and returns the groups."""

    def __init__(self, form: str, pattern: str) -> None:
        self.name, self._pattern = form, pattern

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, ...]:
        if not (match := re.fullmatch(self._pattern, value, re.DOTALL)):
            self.fail(f"{value!r} is not {self.name}")
        return match.groups("")


def connection(command: Command) -> Command:
    for names, text in (
        (["--kubeconfig"], "The kubeconfig file to use."),
        (["--context"], "The kubeconfig context to use."),
        (["-n", "--namespace"], "The job's namespace."),
    ):
        command = click.option(*names, help=text, expose_value=False, is_eager=True, callback=_remember)(command)
    return command


def connected(command: Command) -> Command:
    """Gives the command a Kubectl as its first argument."""

    @functools.wraps(command)
    def with_kubectl(**options: Any) -> None:
        command(_kubectl(click.get_current_context()), **options)

    return connection(with_kubectl)


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    """Keeps a connection flag for later, because kubectl takes these before the command's name or after it."""
    if value is not None:
        context.meta.setdefault("flags", {})[option.name] = value


def _kubectl(context: click.Context) -> Kubectl:
    return Kubectl(context.meta.get("flags", {}), warn)


def _job_names(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    with suppress(ClientError):
        found = _kubectl(context).get_jobs("--request-timeout=3s")["items"]
        return [name for job in found if (name := job["metadata"]["name"]).startswith(typed)]
    return []


name = functools.partial(click.argument, "name", shell_complete=_job_names)
output = click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="Print whole objects.")
nodes = functools.partial(
    click.option,
    "--nodes",
    type=Parts("MIN:MAX or a number", r"([0-9]{1,9})(?::([0-9]{1,9}))?"),
    metavar="MIN[:MAX]",
    callback=lambda _, __, parts: parts and (int(parts[0]), int(parts[1] or parts[0])),
)
resize_policy = click.option(
    "--resize-policy",
    type=click.Choice(["Auto", "InPlace", "Restart"]),
    help="Auto, the default, resizes a Trainer or Lightning script as the same run, or holds it at its full size.",
)
resume_args = click.option(
    "--resume-arg",
    "resume_args",
    multiple=True,
    metavar="ARG",
    help="Add this to the script's arguments once it has saved, as in --resume-arg=--resume; may be repeated.",
)
