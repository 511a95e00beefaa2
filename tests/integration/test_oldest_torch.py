"""A short job on the oldest supported Python and torch. `make compat` runs many more."""

import os
from pathlib import Path

from tests.integration.training.job import Job


def test_the_library_goes_through_a_growth_and_a_killed_rank(stage):
    python = Path(os.environ["OLDEST_PYTHON"])
    job = Job(stage, "ab", "--scaler", PATH=f"{python.parent}:/usr/bin:/bin")
    job.train("a")
    assert Path(f"/proc/{job.pid('a')}/exe").samefile(python)
    assert job.change("ab").lost == 0
    job.arm("a", "backward", "SIGKILL")
    job.lose("a")
    assert job.train("b").lost == 0
    job.finish(1)
