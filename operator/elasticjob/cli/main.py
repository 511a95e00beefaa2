"""The commands and their flags. Each imports what it needs when it runs, so that help and completion are quick."""

import atexit
import functools
import gc
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import IO, Any

import click
from click.shell_completion import ShellComplete

from elasticjob.cli.kubectl import Kubectl
from elasticjob.cli.printing import print_objects, warn

PROGRAM = "kubectl elasticjob"
Command = Callable[..., None]


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    """Keeps a connection flag for later, because kubectl takes these before the command's name or after it."""
    if value is not None:
        context.meta.setdefault("flags", {})[option.name] = value


def _connection_flags(command: Command) -> Command:
    for names, text in (
        (["--kubeconfig"], "The kubeconfig file to use."),
        (["--context"], "The kubeconfig context to use."),
        (["-n", "--namespace"], "The job's namespace."),
    ):
        command = click.option(*names, help=text, expose_value=False, is_eager=True, callback=_remember)(command)
    return command


def _connected(command: Command) -> Command:
    """Gives the command a Kubectl as its first argument."""

    @functools.wraps(command)
    def with_kubectl(**options: Any) -> None:
        command(Kubectl(click.get_current_context().meta.get("flags", {})), **options)

    return _connection_flags(with_kubectl)


def _job_names(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    with suppress(click.ClickException):
        found = Kubectl(context.meta.get("flags", {})).get_jobs("--request-timeout=3s")["items"]
        return [name for job in found if (name := job["metadata"]["name"]).startswith(typed)]
    return []


_name = functools.partial(click.argument, "name", shell_complete=_job_names)
_output = click.option("-o", "--output", type=click.Choice(["json", "yaml"]), help="Print whole objects.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="elasticjob")
@_connection_flags
def cli() -> None:
    """Run and follow elastic PyTorch jobs."""


@cli.command()
@click.argument("name")
@click.option("--image", required=True, help="Any image with PyTorch.")
@click.option("--nodes", required=True, metavar="MIN[:MAX]", help="As in 2:8.")
@click.option("--spares", type=click.IntRange(min=0), default=0, help="Pods that wait to replace a lost node.")
@click.option("--gpus", type=click.IntRange(min=0), default=0, help="NVIDIA GPUs for each node.")
@click.option(
    "--resize-policy",
    type=click.Choice(["Restart", "InPlace"]),
    help="InPlace resizes a Trainer or Lightning script as the same run.",
)
@click.option("--queue", metavar="NAME", help="Wait for quota in this LocalQueue of Kueue's.")
@click.option("--script", type=click.File("rb"), help="A local script, to ship in a ConfigMap.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="May be repeated.")
@click.option("--claim", multiple=True, metavar="NAME:PATH", help="Mount a volume claim; may be repeated.")
@click.option("-f", "--follow", is_flag=True, help="Print the logs until the job ends, and exit with 1 if it failed.")
@click.option(
    "--dry-run", type=click.Choice(["none", "client", "server"]), help="Print the manifest. Alone, it is client."
)
@_output
@click.argument("args", nargs=-1)
@_connected
def run(kubectl: Kubectl, follow: bool, dry_run: str | None, output: str | None, **flags: Any) -> None:
    """Create a job.

    What follows `--` goes to the script. Without --script it is the command, and torchrun is put before a .py file.
    """
    from elasticjob.cli import logs, submission

    request, dry_run = submission.Request(**flags), None if dry_run == "none" else dry_run
    objects = submission.preview(kubectl, request, dry_run) if dry_run else submission.create(kubectl, request)
    if dry_run or output:
        print_objects(objects, output or "yaml")
    else:
        click.echo(f"elasticjob.elasticjob.dev/{request.name} created")
    if follow and not dry_run and logs.follow(kubectl, request.name).status.state == "Failed":
        sys.exit(1)


@cli.command()
@_name(required=False)
@click.option("-A", "--all-namespaces", is_flag=True, help="List the jobs of every namespace.")
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date, until the job ends.")
@_output
@_connected
def status(kubectl: Kubectl, name: str | None, all_namespaces: bool, watch: bool, output: str | None) -> None:
    """Show how a job is doing, or list the jobs."""
    if name and all_namespaces:
        raise click.UsageError("a job cannot be found by name across all namespaces; use -n")
    selection = [name] if name else ["--all-namespaces"] if all_namespaces else []
    bodies = kubectl.poll_jobs(*selection)  # the first request runs during the import
    from elasticjob.cli import screen

    screen.show(bodies if watch else islice(bodies, 1), all_namespaces, watch, output)


@cli.command()
@_name()
@click.option("-f", "--follow", is_flag=True, help="Go on, across rounds and replaced pods, until the job ends.")
@click.option("--rank", type=click.IntRange(min=0), help="Only the node with this rank, whichever pod that is.")
@click.option("--tail", type=click.IntRange(min=-1), default=-1, help="Begin with this many lines of each pod.")
@_connected
def logs(kubectl: Kubectl, name: str, follow: bool, rank: int | None, tail: int) -> None:
    """Print the trainers' logs."""
    from elasticjob.cli import logs

    (logs.follow if follow else logs.print_once)(kubectl, name, rank, tail)


@cli.command()
@_name()
@_connected
def stacks(kubectl: Kubectl, name: str) -> None:
    """Print where every rank is now. Training goes on."""
    from elasticjob.cli import stacks

    stacks.show(kubectl, name)


@cli.command()
@_name()
@click.option(
    "-o",
    "--output",
    type=click.File("w", encoding="utf-8", lazy=True),
    required=True,
    help="As in run.html; - is stdout.",
)
@_connected
def report(kubectl: Kubectl, name: str, output: IO[str]) -> None:
    """Write a page about a running or finished job."""
    from datetime import UTC, datetime

    from elasticjob.api.job import ElasticJob
    from elasticjob.cli import page

    output.write(page.of_job(ElasticJob.model_validate(kubectl.get_jobs(name)), datetime.now(UTC)))


@cli.command()
@_name()
@_output
@_connected
def suspend(kubectl: Kubectl, name: str, output: str | None) -> None:
    """Let the ranks checkpoint, and remove the job's pods."""
    _set_suspended(kubectl, name, True, output)


@cli.command()
@_name()
@_output
@_connected
def resume(kubectl: Kubectl, name: str, output: str | None) -> None:
    """Start a suspended job again."""
    _set_suspended(kubectl, name, False, output)


def _set_suspended(kubectl: Kubectl, name: str, suspended: bool, output: str | None) -> None:
    job = kubectl.get_jobs(name)
    if job.get("status", {}).get("completionTime"):
        raise click.ClickException(f"{name} has {job['status']['state'].lower()}, and a finished job stays finished")
    patched = kubectl.patch_job(name, {"spec": {"suspend": suspended}})
    if output:
        print_objects([patched], output)
    else:
        done = "unchanged" if job["spec"]["suspend"] == suspended else "suspended" if suspended else "resumed"
        click.echo(f"elasticjob.elasticjob.dev/{name} {done}")


@cli.command()
@click.option("-f", "--filename", "file", type=click.File("rb"), required=True, help="YAML or JSON; - is stdin.")
@click.option("--entrypoint", metavar="COMMAND", help="The image's entry point, for a container without a command.")
@_output
@_connected
def convert(kubectl: Kubectl, file: IO[bytes], entrypoint: str | None, output: str | None) -> None:
    """Translate PyTorchJobs and TorchElastic jobs. It needs no cluster."""
    from elasticjob.cli.convert import documents, jobs

    try:
        words = shlex.split(entrypoint or "")
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--entrypoint") from error
    converted, warnings = jobs.convert_all(documents.read(file), words, kubectl.namespace)
    for warning in warnings:
        warn(warning)
    print_objects(converted, output or "yaml")


def main() -> None:
    """Runs the plugin, with errors and exit codes as kubectl has them."""
    gc.set_threshold(200_000)  # collecting during the imports, and again at exit, took a quarter of the time
    atexit.register(gc.freeze)
    words = sys.argv[1:]
    if "--dry-run" in (words[: words.index("--")] if "--" in words else words):  # as in kubectl, its value needs a =
        words[words.index("--dry-run")] = "--dry-run=client"
    try:
        cli(words, prog_name=PROGRAM, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        hint = f"\nSee '{error.ctx.command_path} --help'." if isinstance(error, click.UsageError) and error.ctx else ""
        warn(error.format_message() + hint, kind="error")
        sys.exit(1)
    except click.Abort:
        sys.exit(130)


def complete() -> None:
    """`kubectl_complete-elasticjob`, which kubectl's own completion calls with the words so far."""
    *words, typed = sys.argv[1:] or [""]
    found = ShellComplete(cli, {}, PROGRAM, "").get_completions(words, typed)
    for item in found:
        if item.type == "plain":
            click.echo(f"{item.value}\t{item.help}" if item.help else item.value)
    click.echo(":0" if any(item.type == "file" for item in found) else ":4")  # 4: offer no file names
