"""NaN is traced to a machine or a batch. A job whose weights turn NaN fails, and keeps its last finite checkpoint."""

import sys
from pathlib import Path

import pytest
import torch

from elasticjob.training.model_state import trees
from tests.integration.rehearsal.test_not_finite import run
from tests.recipes.test_auto import LIGHTNING, TRAINER, job_beside_stock, verdicts
from tests.support.frameworks.same_run import SCRIPTS, observed
from tests.support.jobs.local import local_job

LIBRARY = """
import os, torch, elasticjob
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.Adam(model.parameters(), 0.1)
state = elasticjob.State(model=model, optimizer=optimizer, checkpoint_dir=os.environ["OBSERVED"] + "/out")

@elasticjob.run
def train(state):
    while state.step < 12:
        (model(torch.ones(2)).sum() * (torch.nan if state.step == 9 else 1)).backward()
        optimizer.step()
        state.commit()

train(state)
"""
# The first of two optimizers has stepped when the second has NaN, in steps 3 and 6. Its step is compiled.
TWO_OPTIMIZERS = """
import sys, torch, elasticjob
model = torch.nn.ParameterList(torch.zeros(1) for _ in range(2))
optimizers = [torch.optim.SGD([parameter], lr=1) for parameter in model]
state = elasticjob.State(model=model, optimizers=optimizers, checkpoint_dir=f"{sys.argv[1]}/saved")
steps = [torch.compile(lambda: optimizers[0].step(), backend="eager"), optimizers[1].step]

@elasticjob.run
def train(state):
    while state.step < 8:
        model.zero_grad()
        for parameter, step, is_bad in zip(model, steps, (False, state.step in (2, 5))):
            parameter.requires_grad_()
            (parameter * (torch.nan if is_bad else 1)).backward()
            step()
            parameter.requires_grad_(False)
        state.commit()

train(state)
torch.save(torch.cat(list(model)), f"{sys.argv[1]}/weights.pt")
"""
JOBS = {
    "library": (["--no-python", sys.executable, "-c", LIBRARY], "*.pt"),
    "trainer": ([str(SCRIPTS / "odd_trainer.py"), "diverges"], "checkpoint-8/optimizer.pt"),
    "trainer, held": ([str(SCRIPTS / "odd_trainer.py"), "diverges", "scatters"], "checkpoint-8/optimizer.pt"),
    "lightning": ([str(SCRIPTS / "odd_lightning.py"), "diverges"], "*step=8.ckpt"),
}


@pytest.mark.parametrize(("command", "pattern"), JOBS.values(), ids=JOBS)
def test_it_fails_before_its_next_save(tmp_path, command, pattern):
    words = [sys.executable, "-m", "torch.distributed.run", *command]
    with local_job(tmp_path, observed(tmp_path), words, minNodes=2, maxNodes=2) as job:
        job.until(lambda: job.status.get("completionTime"), "the job's end", 400)
        assert (job.condition("Failed")["reason"], job.status["failures"]) == ("NotFinite", 0), job.explain()
    saved = trees.tensors(torch.load(max((tmp_path / "out").glob(pattern)), weights_only=False))
    assert all(tensor.isfinite().all() for tensor in saved.values() if tensor.dim())


@pytest.mark.parametrize(
    "command", [[TRAINER, "evaluates"], [LIGHTNING, "normalizes"]], ids=["trainer, on rank 0", "lightning"]
)
def test_a_faulty_machine_is_dropped_and_the_run_is_stock_torchruns(tmp_path, command):
    with job_beside_stock(tmp_path, [*command, "has_a_faulty_machine", "dropout"], pace=0, minNodes=2) as job:
        job.until_condition("Succeeded", timeout=400)
    assert (verdicts(job).count("NodeFaulty"), len(job.status["faultyNodes"])) == (1, 1)
    assert (job.status["resizeMode"], any(e.get("stepsLost") for e in job.status["history"])) == ("SameRun", False)


@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_a_bad_sample_fails_the_job_which_saves_the_step_before(tmp_path, script):
    words = [sys.executable, "-m", "torch.distributed.run", script, "has_a_bad_sample"]
    with local_job(tmp_path, observed(tmp_path), words, minNodes=2, maxNodes=2) as job:
        assert "so its batch is the cause" in job.until_condition("Failed", reason="NotFinite", timeout=400)["message"]
        saved = job.status["checkpoint"]
        assert (saved["step"], Path(saved["path"]).exists()) == (job.status["notFinite"]["step"] - 1, True)


@pytest.mark.parametrize("command", [[TRAINER, "evaluates"], [LIGHTNING, "normalizes"]], ids=["trainer", "lightning"])
def test_a_bad_sample_is_skipped_in_each_epoch_and_leaves_no_nan_in_the_statistics(tmp_path, command):
    words = [sys.executable, "-m", "torch.distributed.run", *command, "has_a_bad_sample"]
    spec = {"minNodes": 1, "maxNodes": 2, "replicas": 1, "failurePolicy": {"onNotFinite": "SkipStep"}}
    with local_job(tmp_path, observed(tmp_path), words, **spec) as job:
        job.until(lambda: job.status.get("completionTime"), "the job's end", 400)
        assert (job.status["state"], job.status["skippedSteps"]["count"]) == ("Succeeded", 4), job.explain()
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "whole-weights.pt")[:-1])


def test_a_job_that_goes_back_to_its_checkpoint_skips_the_same_steps_again(tmp_path):
    job = run(tmp_path, "", TWO_OPTIMIZERS, minNodes=1, maxNodes=1, failurePolicy={"onNotFinite": "SkipStep"})
    assert job.status.get("skippedSteps") == {"count": 2, "latest": [3, 6]}, job.explain()
    assert torch.load(tmp_path / "weights.pt").tolist() == [-6, -6]
