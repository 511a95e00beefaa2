"""`stacks`: asks every pod of the round for its workers' stacks, and prints identical ones once."""

import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import click

from elasticjob.api.job import ElasticJob
from elasticjob.cli.printing import plain, warn
from elasticjob.client.kubectl import Kubectl, error_message
from elasticjob.protocol import stacks
from elasticjob.protocol.stacks import Stack

_COMMAND = ("sh", "/elasticjob/run/stacks")  # the agent writes it in each round
_AT_ONCE = 16
_TIMEOUT = 30
_NAMED_PODS = 3


def show(kubectl: Kubectl, name: str) -> None:
    """Prints every rank's stack. A pod that does not answer gets a warning, since it may be the cause of a hang."""
    job = ElasticJob.model_validate(kubectl.get_jobs(name))
    if not job.spec.managed:
        raise click.ClickException(f"{name} has the Torchrun launcher, and only Managed collects stacks")
    if job.status.open_round is None:
        raise click.ClickException(f"{name} is {job.status.state.lower()}, so no round is training")
    pods = [worker.name for worker in job.status.ranked_workers]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = pool.map(lambda pod: _ask(kubectl, pod, job.spec.trainer["name"]), pods)
        found = [(pod, stack) for pod, answer in zip(pods, answers, strict=True) for stack in answer]
    if not found:
        raise click.ClickException("no pod has given a stack")
    click.echo(plain("\n".join(lines(found))))


def lines(found: Sequence[tuple[str, Stack]]) -> Iterator[str]:
    """Yields a block for each distinct stack: first the ranks that block the others, and then the rarest stacks."""
    odd = {place.rank for place in stacks.odd_ones([stacks.place_of(stack) for _, stack in found])}
    groups = defaultdict(list)
    for pod, stack in found:
        groups[stack.rank not in odd, "\n".join(_stack_lines(stack))].append((pod, stack))
    for number, ((_, text), members) in enumerate(sorted(groups.items(), key=lambda g: (g[0][0], len(g[1])))):
        pods = list(dict.fromkeys(pod for pod, _ in members))
        named = ", ".join(pods) if len(pods) <= _NAMED_PODS else f"{len(pods)} pods"
        waits = ", waiting in a collective" if stacks.place_of(members[0][1]).doing == "waiting" else ""
        yield from [""] if number else []
        yield f"Rank{'s' * (len(members) > 1)} {_ranges([stack.rank for _, stack in members])} ({named}){waits}:"
        yield text


def _stack_lines(stack: Stack, indent: str = "  ") -> Iterator[str]:
    """Yields a stack's lines in the order of a traceback, with the user's own code marked."""
    if stack.is_frozen:
        yield f"{indent}frozen: the process is stopped, or does not run"
    for frame in reversed(stack.shown_frames):
        yield f"{indent}{'>' if frame.is_the_users else ' '} {frame}"
    for text in sorted({"\n".join(_stack_lines(loader, indent + "  ")) for loader in stack.loaders}):
        yield f"{indent}In a DataLoader's process:\n{text}"


def _ranges(ranks: list[int]) -> str:
    """Formats ranks as ranges, as in "0-2, 5"."""
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda item: item[1] - item[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _ask(kubectl: Kubectl, pod: str, container: str) -> list[Stack]:
    with kubectl.start("exec", pod, f"--container={container}", "--", *_COMMAND) as process:
        try:
            output, errors = process.communicate(timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
            warn(f"pod {pod} did not answer in {_TIMEOUT} s")
            return []
    if process.returncode:
        is_old = _COMMAND[1].encode() in errors
        warn(f"pod {pod}: {'its agent is from a release without stacks' if is_old else error_message(errors)}")
        return []
    try:
        return stacks.from_json(output)
    except (ValueError, TypeError):
        warn(f"pod {pod} gave an answer that can't be read")
        return []
