"""`rehearse`: checks the flags, shows the progress on stderr, and prints the result."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import time
import traceback
from datetime import UTC, datetime
from pathlib import Path

import click
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner

from elasticjob.api.spec import ResizePolicy
from elasticjob.cli import findings, page, stacks
from elasticjob.cli.printing import plain
from elasticjob.client.run import bounds
from elasticjob.rehearsal.options import FRESH_FOLDER, Options
from elasticjob.rehearsal.rehearse import Rehearsal, rehearse
from elasticjob.rehearsal.result import Verdict

_MOST_NODES = 16  # each node is three processes that import torch
_EXIT_CODES = {Verdict.SAFE: 0, Verdict.UNSAFE: 1, Verdict.UNKNOWN: 2}
_HAS_TORCH = "import importlib.util, sys; assert importlib.util.find_spec('torch'); print(sys.executable)"


class _Narrator:
    """Prints a line for each event of the rehearsal. On a terminal, the last line counts the steps."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._spinner, self._began_at = Spinner("line"), time.monotonic()
        self.live = Live(self._spinner, console=self._console, transient=True, redirect_stdout=False)

    def say(self, news: str) -> None:
        self._console.print(f"{time.monotonic() - self._began_at:4.0f} s  {plain(news)}", soft_wrap=True)

    def count(self, steps: int, nodes: int) -> None:
        self._spinner.text = f"{steps} steps taken, {nodes} training" if steps else "starting"


def run(
    script: str,
    args: tuple[str, ...],
    nodes: tuple[int, int],
    resize_policy: str | None,
    resume_args: tuple[str, ...],
    steps: int | None,
    timeout: int,
    python: str | None,
    chdir: str,
    logs: str | None,
    output: str | None,
    report: str | None,
) -> int:
    """Runs the `rehearse` command, and returns its exit code."""
    if sys.platform != "linux":
        raise click.ClickException("a rehearsal needs Linux, as the agent does; use WSL or a container")
    if chdir != FRESH_FOLDER and not Path(chdir).is_dir():
        raise click.BadParameter(f"{chdir} is not a folder", param_hint="--chdir")
    fewest, most = bounds(nodes, _MOST_NODES)
    options = Options(
        script=Path(script),
        python=_python_with_torch(python),
        args=args,
        min_nodes=fewest,
        max_nodes=most,
        resize_policy=ResizePolicy(resize_policy) if resize_policy else None,
        resume_args=resume_args,
        steps=steps,
        timeout=timeout,
        chdir=chdir,
        logs=Path(logs) if logs else None,
    )
    try:
        return _rehearse(options, output, Path(report) if report else None)
    except click.Abort:
        raise
    except OSError as error:
        raise click.ClickException(str(error)) from error
    except Exception as error:  # Python's own exit code, 1, would mean "not safe"
        traceback.print_exc()
        raise click.ClickException("the rehearsal itself has failed") from error


def _rehearse(options: Options, output: str | None, report_file: Path | None) -> int:
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    if report_file:
        report_file.touch()  # so that a wrong path does not cost the whole rehearsal
    narrator = _Narrator()
    with narrator.live:
        result, job, found = asyncio.run(_until_signalled(options, narrator))
    result.stacks = "\n".join(stacks.lines(found)) or None
    if output:
        click.echo(json.dumps(result.to_json(), indent=4))
    else:
        if result.stacks:
            click.echo(f"\n{plain(result.stacks)}")  # unwrapped, so that a terminal can link its paths
        Console(markup=False, emoji=False, highlight=False).print(findings.of_rehearsal(result))
    if report_file:
        report_file.write_text(page.of_job(job, datetime.now(UTC), result), encoding="utf-8")
    return _EXIT_CODES[result.verdict]


async def _until_signalled(options: Options, narrator: _Narrator) -> Rehearsal:
    """Runs the rehearsal, and cancels it on SIGINT or SIGTERM so that its temporary folder is removed."""
    task = asyncio.create_task(rehearse(options, narrator))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        return await task
    except asyncio.CancelledError:
        raise click.Abort from None


def _python_with_torch(named: str | None) -> Path:
    """Returns the Python to run the script with: the named one, or else this one or `python3`, whichever has torch.

    The command may be in an environment of its own, as under pipx, and the script's packages in the active one.
    """
    for candidate in filter(None, map(shutil.which, [named] if named else [sys.executable, "python3"])):
        if found := subprocess.run([candidate, "-c", _HAS_TORCH], capture_output=True, text=True).stdout.strip():
            return Path(found)
    raise click.ClickException(
        f"{named} is not a Python with torch"
        if named
        else "no Python with torch was found; install torch, activate the script's environment, or use --python"
    )
