"""The commands and their flags. Each imports what it needs when it runs, so that help and completion are quick."""

import atexit
import gc
import shlex
import sys
from itertools import islice
from typing import IO, Any

import click
from click.shell_completion import ShellComplete

from elasticjob.cli import flags
from elasticjob.cli.printing import print_objects, warn
from elasticjob.client import edits
from elasticjob.client.errors import ClientError
from elasticjob.client.kubectl import Kubectl

PLUGIN = "kubectl elasticjob"


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="elasticjob")
@flags.connection
def cli() -> None:
    """Rehearse, run and follow elastic PyTorch jobs."""


@cli.command()
@click.argument("name")
@click.option("--image", required=True, help="Any image with PyTorch.")
@flags.nodes(required=True, help="As in 2:8.")
@click.option("--spares", type=click.IntRange(min=0), default=0, help="Pods that wait to replace a lost node.")
@click.option("--gpus", type=click.IntRange(min=0), default=0, help="GPUs for each node.")
@click.option("--gpu-resource", metavar="NAME", help="What the cluster calls those GPUs, if not nvidia.com/gpu.")
@click.option("--cpu", metavar="AMOUNT", help="Cores for each node, as in 8 or 500m.")
@click.option("--memory", metavar="AMOUNT", help="Memory for each node, as in 32Gi.")
@click.option("--service-account", metavar="NAME", help="The account that the pods run as.")
@click.option("--toleration", "tolerations", multiple=True, metavar="KEY[=VALUE][:EFFECT]", help="May be repeated.")
@click.option(
    "--node-selector", multiple=True, type=flags.Parts("LABEL=VALUE", "([^=]+)=([^=]*)"), help="May be repeated."
)
@flags.resize_policy
@flags.resume_args
@click.option("--checkpoint-url", metavar="URL", help="Keep the checkpoints and the output there, as in s3://runs/a.")
@click.option("--queue", metavar="NAME", help="Wait for quota in this LocalQueue of Kueue's.")
@click.option("--script", type=click.Path(allow_dash=True), help="A local script to ship, or one in --dir.")
@click.option("--dir", type=click.Path(file_okay=False), help="A folder to ship, as the working directory.")
@click.option("--include", multiple=True, metavar="PATTERN", help="Ship this even if it is untracked or a secret.")
@click.option("--requirements", type=click.Path(dir_okay=False), help="Install these packages in each pod first.")
@click.option("--env", multiple=True, type=flags.Parts("NAME=VALUE", "([^=]+)=(.*)"), help="May be repeated.")
@click.option("--secret", "secrets", multiple=True, metavar="NAME", help="Make its keys variables; may be repeated.")
@click.option(
    "--claim",
    "claims",
    multiple=True,
    type=flags.Parts("NAME:/PATH", "([^:]+):(/.*)"),
    help="Mount a volume claim; may be repeated.",
)
@click.option("-f", "--follow", is_flag=True, help="Print the logs until the job ends, and exit with 1 if it failed.")
@click.option(
    "--dry-run", type=click.Choice(["none", "client", "server"]), help="Print the manifest. Alone, it is client."
)
@flags.output
@click.argument("args", nargs=-1)
@flags.connected
def run(kubectl: Kubectl, name: str, follow: bool, dry_run: str | None, output: str | None, **fields: Any) -> None:
    """Create a job.

    What follows `--` goes to the script. Without --script it is the command, and torchrun is put before a .py file.
    """
    from elasticjob.cli.logs import show
    from elasticjob.client import logs, submission
    from elasticjob.client.run import Run

    fields |= {option: dict(fields[option]) for option in ("env", "node_selector")}
    fields["script"] = "/dev/stdin" if fields["script"] == "-" else fields["script"]
    job, dry_run = Run(**fields), None if dry_run == "none" else dry_run
    objects = submission.preview(kubectl, name, job, dry_run) if dry_run else submission.create(kubectl, name, job, {})
    if dry_run or output:
        print_objects(objects, output or "yaml")
    else:
        click.echo(f"elasticjob.elasticjob.dev/{name} created")
    if (
        follow
        and not dry_run
        and (ended := show(logs.follow(kubectl, name), labelled=True))
        and ended.state == "Failed"
    ):
        sys.exit(1)


@cli.command()
@flags.name(required=False)
@click.option("-A", "--all-namespaces", is_flag=True, help="List the jobs of every namespace.")
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date, until the job ends.")
@flags.output
@flags.connected
def status(kubectl: Kubectl, name: str | None, all_namespaces: bool, watch: bool, output: str | None) -> None:
    """Show how a job is doing, or list the jobs."""
    if name and all_namespaces:
        raise click.UsageError("a job cannot be found by name across all namespaces; use -n")
    selection = [name] if name else ["--all-namespaces"] if all_namespaces else []
    bodies = kubectl.poll_jobs(*selection)  # the first request runs during the import
    from elasticjob.cli import screen

    screen.show(bodies if watch else islice(bodies, 1), all_namespaces, watch, output)


@cli.command()
@flags.name()
@click.option("-f", "--follow", is_flag=True, help="Go on, across rounds and replaced pods, until the job ends.")
@click.option("--rank", type=click.IntRange(min=0), help="Only the node with this rank, whichever pod that is.")
@click.option("--tail", type=click.IntRange(min=-1), default=-1, help="Begin with this many lines of each pod.")
@flags.connected
def logs(kubectl: Kubectl, name: str, follow: bool, rank: int | None, tail: int) -> None:
    """Print the trainers' logs."""
    from elasticjob.cli.logs import show
    from elasticjob.client import logs

    show((logs.follow if follow else logs.read)(kubectl, name, rank, tail), labelled=rank is None)


@cli.command()
@flags.name()
@flags.connected
def stacks(kubectl: Kubectl, name: str) -> None:
    """Print where every rank is now. Training goes on."""
    from elasticjob.cli import stacks

    stacks.show(kubectl, name)


@cli.command()
@flags.name()
@click.option(
    "-o",
    "--output",
    type=click.File("w", encoding="utf-8", lazy=True),
    required=True,
    help="As in run.html; - is stdout.",
)
@flags.connected
def report(kubectl: Kubectl, name: str, output: IO[str]) -> None:
    """Write a page about a running or finished job."""
    from datetime import UTC, datetime

    from elasticjob.api.job import ElasticJob
    from elasticjob.cli import page

    output.write(page.of_job(ElasticJob.model_validate(kubectl.get_jobs(name)), datetime.now(UTC)))


@cli.command()
@flags.name()
@flags.output
@flags.connected
def suspend(kubectl: Kubectl, name: str, output: str | None) -> None:
    """Let the ranks checkpoint, and remove the job's pods."""
    _set_suspended(kubectl, name, True, output)


@cli.command()
@flags.name()
@flags.output
@flags.connected
def resume(kubectl: Kubectl, name: str, output: str | None) -> None:
    """Start a suspended job again."""
    _set_suspended(kubectl, name, False, output)


def _set_suspended(kubectl: Kubectl, name: str, suspended: bool, output: str | None) -> None:
    job, has_changed = edits.change_spec(kubectl, name, {"suspend": suspended})
    if output:
        print_objects([job], output)
    else:
        done = "unchanged" if not has_changed else "suspended" if suspended else "resumed"
        click.echo(f"elasticjob.elasticjob.dev/{name} {done}")


@cli.command()
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@flags.nodes(default="1:3", help="The sizes to go between. The default is 1:3.")
@flags.resize_policy
@flags.resume_args
@click.option("--steps", type=click.IntRange(min=1), help="For each run. The default is what the changes need.")
@click.option(
    "--timeout", type=click.IntRange(1, 36000), default=300, help="Seconds to wait for a step; 300 by default."
)
@click.option("--python", help="The Python with the script's packages. The default is one with torch.")
@click.option("--chdir", default=".", metavar="FOLDER", help="The script's working directory, which may be {dir}.")
@click.option("--logs", type=click.Path(file_okay=False), help="Keep each node's output in this folder.")
@click.option("--report", type=click.Path(dir_okay=False), help="Write a page about the run, as in run.html.")
@click.option("-o", "--output", type=click.Choice(["json"]), help="Print the result for a program.")
@click.argument("args", nargs=-1)
def rehearse(**options: Any) -> None:
    """Tell whether a script is safe to run elastically. It needs no cluster.

    The script runs on this machine, undisturbed and then through a shrink, a growth, a killed node and the loss of all
    nodes. What follows `--` goes to it, and {dir} in there becomes a fresh folder for each run.

    It exits with 0 if the script is safe, 1 if it is not, and 2 if it could not tell.
    """
    from elasticjob.cli import rehearse

    sys.exit(rehearse.run(**options))


@cli.command()
@click.option("-f", "--filename", "file", type=click.File("rb"), required=True, help="YAML or JSON; - is stdin.")
@click.option("--entrypoint", metavar="COMMAND", help="The image's entry point, for a container without a command.")
@flags.nodes(help="Make every job elastic between these sizes, as in 2:8.")
@flags.output
@flags.connected
def convert(
    kubectl: Kubectl, file: IO[bytes], entrypoint: str | None, nodes: tuple[int, int] | None, output: str | None
) -> None:
    """Translate TrainJobs, PyTorchJobs and TorchElastic jobs.

    It needs a cluster only for a TrainJob whose runtime is not in the file.
    """
    from elasticjob.cli.convert import documents, jobs

    try:
        words = shlex.split(entrypoint or "")
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--entrypoint") from error
    converted, warnings = jobs.convert_all(documents.read(file), words, kubectl, nodes)
    for warning in warnings:
        warn(warning)
    print_objects(converted, output or "yaml")


def main() -> None:
    """Runs `elasticjob` or the plugin, with error messages and exit codes like kubectl's."""
    gc.set_threshold(200_000)  # collecting during the imports, and again at exit, took a quarter of the time
    atexit.register(gc.freeze)
    words = sys.argv[1:]
    if "--dry-run" in (words[: words.index("--")] if "--" in words else words):  # as in kubectl, its value needs a =
        words[words.index("--dry-run")] = "--dry-run=client"
    # For `rehearse`, exit code 1 means that the script is not safe.
    error_code = 2 if next((word for word in words if word in cli.commands), None) == "rehearse" else 1
    try:
        cli(words, prog_name="elasticjob" if sys.argv[0].endswith("/elasticjob") else PLUGIN, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        hint = f"\nSee '{error.ctx.command_path} --help'." if isinstance(error, click.UsageError) and error.ctx else ""
        warn(error.format_message() + hint, kind="error")
        sys.exit(error_code)
    except ClientError as error:
        warn(str(error), kind="error")
        sys.exit(error_code)
    except click.Abort:
        sys.exit(130)


def complete() -> None:
    """Runs `kubectl_complete-elasticjob`, which kubectl's own completion calls with the words so far."""
    *words, typed = sys.argv[1:] or [""]
    found = ShellComplete(cli, {}, PLUGIN, "").get_completions(words, typed)
    for item in found:
        if item.type == "plain":
            click.echo(f"{item.value}\t{item.help}" if item.help else item.value)
    click.echo(":0" if any(item.type == "file" for item in found) else ":4")  # 4: offer no file names
