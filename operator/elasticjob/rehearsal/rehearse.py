"""A whole rehearsal: its runs, and the comparison."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from elasticjob.api.job import ElasticJob
from elasticjob.protocol.stacks import Stack
from elasticjob.rehearsal import runs
from elasticjob.rehearsal.checks import judge
from elasticjob.rehearsal.options import Options
from elasticjob.rehearsal.result import Result


class Rehearsal(NamedTuple):
    """The result, with the disturbed run's job and stacks. They are the undisturbed run's if that has settled it."""

    result: Result
    job: ElasticJob
    stacks: list[tuple[str, Stack]]


async def rehearse(options: Options, narrator: runs.Narrator) -> Rehearsal:
    """Makes only the runs that the verdict needs."""
    with tempfile.TemporaryDirectory(prefix="elasticjob-") as folder:
        undisturbed, job = await runs.undisturbed(options, Path(folder), narrator)
        if obstacles := judge.obstacles(undisturbed):
            return Rehearsal(Result.of(obstacles), job, undisturbed.stacks)
        disturbed, job = await runs.disturbed(options, Path(folder), narrator, undisturbed)
        result = judge.compare(undisturbed, disturbed)
        if judge.needs_control(disturbed, result):
            control = await runs.control(options, Path(folder), narrator, undisturbed)
            result = judge.compare(undisturbed, disturbed, control)
    return Rehearsal(result.model_copy(update={"resize_mode": disturbed.resize_mode}), job, disturbed.stacks)
