"""A script that resumes only with a flag, in a whole job: the operator's rules, a real agent and a lost node."""

import asyncio
import sys
import tempfile
from pathlib import Path

import torch

from elasticjob.api.spec import Spec
from elasticjob.rehearsal.local.job import running
from tests.support.api import ROOT, manifest
from tests.support.waiting import until

CODE = """
build(None)
if sys.argv[2:] == ["--resume", 2 * "$"]:
    load()
train(5)
is_first_start = not Path("last.pt").exists()
save()
if is_first_start:
    stand_still()
"""


def lose_the_node_after_a_save(folder, **fields):
    """Returns the status that the job ends with, and the step of its checkpoint."""
    container = {"command": [sys.executable, str(ROOT / "tests/support/own_loop.py"), CODE], "workingDir": str(folder)}
    spec = Spec.model_validate(manifest(container=container, minNodes=1, maxNodes=1, **fields)["spec"])

    async def run(home):
        async with running("job", spec, home, folder) as backend:
            await asyncio.to_thread(until, lambda: backend.job.status.saved, "the save", 120)
            (node,) = backend.nodes.values()
            node.delete(1)
            await asyncio.to_thread(until, lambda: backend.job.status.completion_time, "the job's end", 120)
            return backend.job.status

    with tempfile.TemporaryDirectory() as home:  # pytest's own folders are too deep for sockets
        status = asyncio.run(run(Path(home)))
    return status, torch.load(folder / "last.pt")["optimizer"]["state"][0]["step"]


def test_without_the_flag_the_job_fails_by_name_and_keeps_its_checkpoint(tmp_path):
    status, _ = lose_the_node_after_a_save(tmp_path)
    failed = status.condition("Failed")
    assert (failed.reason, status.failures) == ("DidNotResume", 0)
    assert "resumeArgs" in failed.message
    assert (tmp_path / "last.pt").stat().st_mtime <= (tmp_path / "waiting").stat().st_mtime


def test_with_the_flag_in_resume_args_it_goes_on(tmp_path):
    status, step = lose_the_node_after_a_save(tmp_path, resumeArgs=["--resume", "$$"])
    assert (status.state, step) == ("Succeeded", 10)
