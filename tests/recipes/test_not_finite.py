"""A job whose weights turn NaN fails by name, and keeps its last finite checkpoint."""

import sys

import pytest
import torch

from elasticjob.training.model_state import trees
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
