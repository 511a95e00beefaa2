"""A whole rehearsal: both runs, and the comparison."""

import tempfile
from pathlib import Path

from elasticjob.api.job import ElasticJob
from elasticjob.rehearsal import runs
from elasticjob.rehearsal.checks import judge
from elasticjob.rehearsal.options import Options
from elasticjob.rehearsal.result import Result


async def rehearse(options: Options, narrator: runs.Narrator) -> tuple[Result, ElasticJob]:
    """Returns the result, and the job of the last run that was made."""
    with tempfile.TemporaryDirectory(prefix="elasticjob-") as folder:
        undisturbed, job = await runs.undisturbed(options, Path(folder), narrator)
        if obstacles := judge.obstacles(undisturbed):
            return Result.of(obstacles), job
        disturbed, job = await runs.disturbed(options, Path(folder), narrator, undisturbed)
    return judge.compare(undisturbed, disturbed), job
