"""A pod whose devices the operator can't count starts a process for each one that torch sees."""

import sys

import pytest

from tests.support import gpus
from tests.support.jobs.local import local_job

NOTES_ITS_RANK = "import os, pathlib, sys; pathlib.Path(sys.argv[1], f'rank-{os.environ[\"RANK\"]}').touch()"


@pytest.mark.parametrize(("visible", "processes"), [("0,1,2", 3), (None, 1)], ids=["three GPUs", "none"])
def test_a_claim_gives_a_process_for_each_device(tmp_path, visible, processes):
    (script := tmp_path / "train.py").write_text(NOTES_ITS_RANK)
    variables = gpus.variables(tmp_path) | {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    words, resources = [sys.executable, str(script), str(tmp_path)], {"claims": [{"name": "gpus"}]}
    with local_job(tmp_path, variables, words, resources, minNodes=1, maxNodes=1) as job:
        job.until_condition("Succeeded", timeout=200)
    assert len(list(tmp_path.glob("rank-*"))) == processes
