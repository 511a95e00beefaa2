"""How a node with several GPUs begins, on simulated ones."""

import sys

import pytest

from tests.integration.gpus.test_on_simulated_gpus import RUNS
from tests.support import gpus
from tests.support.frameworks.same_run import assert_same_run, observed, run_stock
from tests.support.frameworks.trial import Trial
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


@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", RUNS)
def test_a_node_with_two_gpus_begins_alone_after_a_second_load(stage, framework):
    stage.patience, stock = 300, stage.folder / "stock"
    variables = gpus.variables(stage.folder, observed(stock)["PYTHONPATH"])
    run_stock(stock, [*RUNS[framework], "stock"], 2, 2, **variables)
    trial = Trial(stage, RUNS[framework], 2, 2, **variables)
    trial.train("a")
    trial.finish()
    assert "The script loads once more, as rank 2" in stage.log("a")
    assert_same_run(trial.folder, stock, tolerance=2e-3 if framework == "transformers" else 1e-5)
