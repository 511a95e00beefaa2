"""Checkpoints in a real S3 server, through s3fs."""

import os
import re
import subprocess
import sys

import pytest

from tests.integration.training.job import Job, ShardedJob
from tests.support.api import ROOT
from tests.support.sharded import script
from tests.support.sharded.s3 import BUCKET, S3


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.mark.parametrize("kind", [Job, ShardedJob])
def test_an_outage_shows_and_stops_neither_training_nor_a_change_and_a_suspension_loses_nothing(stage, s3, kind):
    run = kind.__name__
    options = [f"--url=s3://{BUCKET}/{run}", "--interval=0.5"]
    job = kind(stage, "abx", *options, PYTHONPATH=os.environ["FRAMEWORKS"], **s3.variables)
    job.train("ab")
    stage.until(lambda: len(s3.checkpoints(run)) >= 2, "checkpoints")

    def problems():
        return {stage.registration(pod).storage_problem for pod in job.members} - {""}

    with s3.frozen():
        assert stage.until(problems, "the problem") == {f"Can't write to s3://{BUCKET}/{run}: it does not answer."}
        assert job.change("abx", commits=20).lost == 0
    before = s3.checkpoints(run)
    stage.until(lambda: not problems() and s3.checkpoints(run) != before, "checkpoints to be written again")

    job.drain()
    job.train("ab")
    stage.stop("drain", suspended=True)
    job.dismiss("ab")
    job.until_gone("ab")
    job.arm("x", "forward", "SIGKILL")  # it still has an earlier state
    job.begin("x")
    job.lose("x")
    step = len(job.commits("a"))
    with s3.frozen():
        order = job.begin("x")
        stage.until(problems, "the wait for the checkpoint to show")
    assert job.until_commits(order).resumed_from >= step
    job.finish()
    assert [name.rpartition(".")[2] for name in s3.checkpoints(run)] == ["pt" if kind is Job else "sharded"] * 2


@pytest.mark.parametrize(
    ("url", "variables", "cause"),
    [
        (f"s3://{BUCKET}/run", {"PYTHONPATH": ""}, "no driver for the checkpoint_dir s3://runs/run: Install s3fs"),
        (f"s3://{BUCKET}/run", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "Can't use the checkpoint_dir .*signature"),
        ("s3://missing/run", {}, "Can't use the checkpoint_dir s3://missing/run: the bucket missing does not exist"),
    ],
    ids=["no driver", "wrong credentials", "no bucket"],
)
def test_what_cannot_work_fails_before_the_first_step_and_names_the_cause(tmp_path, s3, url, variables, cause):
    (tmp_path / "steps").mkdir()
    env = os.environ | s3.variables | {"PYTHONPATH": os.environ["FRAMEWORKS"], "GLOO_SOCKET_IFNAME": "lo"} | variables
    env["PYTHONPATH"] += f":{ROOT / 'operator'}"
    command = [sys.executable, script.__file__, tmp_path, f"--url={url}", "--interval=1", "--steps=1"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, list((tmp_path / "steps").iterdir())) == (1, [])
    assert re.search(cause, result.stderr.splitlines()[-1]), result.stderr
