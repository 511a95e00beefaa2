"""The library and the frameworks on simulated GPUs, under real agents and with two processes on each node."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.training.job import Job
from tests.support import gpus
from tests.support.frameworks.same_run import SCRIPTS, assert_same_run, observed, run_stock
from tests.support.frameworks.trial import Trial

RUNS = {
    "transformers": [SCRIPTS / "with_trainer.py", "fp16=true", "max_steps=24"],
    "lightning": [SCRIPTS / "with_lightning.py", "num_nodes=2", "max_steps=24"],
}


def test_the_library_keeps_its_state_through_changes_a_killed_rank_and_a_network_error(stage):
    job = Job(stage, "ab", "--scaler", "--pause=0.1", procs=2, **gpus.variables(stage.folder))
    job.train("a")
    first = job.pid("a")
    assert job.change("ab").lost == 0

    job.arm("b", "backward", "break-link")
    outcome = stage.outcome("b")  # with no order, since heartbeats go on
    assert (outcome.result, outcome.cause, "COMM_ERROR" in stage.log("b")) == ("failed", "peer", True)
    stage.stop("abort")
    pids = [job.pid(pod) for pod in "ab"]
    assert job.train("ab").lost == 0
    assert [job.pid(pod) for pod in "ab"] == pids

    job.arm("b", "backward", "SIGKILL")
    job.lose("b")
    assert job.train("ab").lost == 0

    job.drain()
    job.arm("b", "authenticated", "SIGSTOP")  # just before NCCL starts
    job.begin("ab")
    job.lose("b")
    assert job.train("ab").lost == 0
    assert job.pid("a") == first
    job.finish(4)
    gpus.assert_each_process_used_only_its_own(stage.folder, 4)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", RUNS)
def test_a_framework_through_a_shrink_a_growth_and_a_lost_node_is_stock_torchruns_run(stage, framework):
    stage.patience, stock = 300, stage.folder / "stock"
    variables = gpus.variables(stage.folder, observed(stock)["PYTHONPATH"])
    run_stock(stock, [*RUNS[framework], "stock"], 2, 2, **variables)
    trial = Trial(stage, RUNS[framework], 2, 2, **variables)
    for pods in ("ab", "a"):
        assert trial.train(pods).lost == 0
        trial.drain()
    assert trial.train("ab").lost == 0
    trial.lose("b", at="batch")
    assert trial.train("a").lost == 0
    trial.finish()
    assert_same_run(trial.folder, stock, tolerance=2e-3 if framework == "transformers" else 1e-5)
    stage.agents["a"].terminate()
    gpus.assert_each_process_used_only_its_own(stage.folder, 2)


def test_the_tests_that_need_a_gpu_in_their_own_process(tmp_path):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", Path(__file__).with_name("in_process")]
    env = os.environ | gpus.variables(tmp_path, os.environ["FRAMEWORKS"])
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]
