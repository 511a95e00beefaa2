"""Runs a whole rehearsal: the runs, and their comparison."""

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
    """The result, with the disturbed run's job and stacks, or the undisturbed run's if there was no second run."""

    result: Result
    job: ElasticJob
    stacks: list[tuple[str, Stack]]


async def rehearse(options: Options, narrator: runs.Narrator) -> Rehearsal:
    """Runs the script undisturbed, then through changes, then as a control, and stops once the verdict is known."""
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
