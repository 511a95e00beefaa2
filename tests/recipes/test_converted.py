"""Converted TrainJobs, run as whole jobs on local processes."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.jobs.local import PROBE, local_job
from tests.support.train_jobs import HOSTFILE, PRINTS_ITS_RANK, deepspeed, runtime, shipping, trainjob
from tests.unit.cli.test_convert import convert


def converted(folder, *documents, nodes=None):
    (job,), _ = convert(list(documents), nodes=nodes)
    job["spec"]["template"]["spec"]["containers"][0]["workingDir"] = str(folder)
    return local_job(folder, **job["spec"])


@pytest.fixture(autouse=True)
def _this_python_comes_first(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def test_a_function_from_the_sdk_goes_through_a_resize(tmp_path):
    code = f"import runpy, sys; sys.argv[1:] = ['{tmp_path}']; runpy.run_path('{PROBE}', run_name='__main__')"
    with converted(tmp_path, trainjob(shipping(code)), runtime(), nodes=(1, 2)) as job:
        job.until_training(2)
        job.edit(replicas=1)
        job.until_training(1)
        job.finish()
        assert job.status["failures"] == 0


@pytest.mark.parametrize(
    ("command", "base", "expected"),
    [
        (PRINTS_ITS_RANK, runtime(), ["node 0 2", "node 1 2"]),
        (["deepspeed", *HOSTFILE, "t.py", "a"], deepspeed(), ["node --local_rank=0 a"] * 2),
        (["mpirun", "-x", "A=a", "sh", "-c", "echo node $RANK $A"], deepspeed(), ["node 0 a", "node 1 a"]),
    ],
    ids=["python", "deepspeed", "mpirun"],
)
def test_each_process_is_told_its_place(tmp_path, command, base, expected):
    (tmp_path / "t.py").write_text("import sys; print('node', *sys.argv[1:])")
    with converted(tmp_path, trainjob(command), base) as job:
        job.until_condition("Succeeded", timeout=180)
        lines = [line for worker in job.status["workers"] for line in job.log(worker["name"]).splitlines()]
    assert sorted(line for line in lines if line.startswith("node ")) == expected
