"""NaN gradients are traced to a machine or to a batch, by real agents under the real rules."""

import sys

import torch

from tests.support.jobs.local import local_job

# Its arguments are a folder, and where step 5 goes wrong: on a pod, or in the first sample of rank 1.
SCRIPT = """
import os, sys, torch, elasticjob
folder, fault = sys.argv[1:]
model = torch.nn.Linear(1, 1, bias=False).double()
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
state = elasticjob.State(model=model, optimizer=optimizer, checkpoint_dir=f"{folder}/saved")

@elasticjob.run
def train(state):
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    while state.step < 8:
        is_bad = os.environ["HOSTNAME"].endswith(fault) or (fault, os.environ["RANK"], state.step) == ("batch", "1", 4)
        optimizer.zero_grad()
        ddp(torch.full([1], torch.inf if is_bad and state.step >= 4 else state.step + 1.0).double()).sum().backward()
        optimizer.step()
        state.commit()

train(state)
torch.save(model.weight, f"{folder}/weight-{os.environ['RANK']}.pt")
"""


def run(folder, fault, source=SCRIPT, **spec):
    (script := folder / "train.py").write_text(source)
    with local_job(folder, command=[sys.executable, str(script), str(folder), fault], **spec) as job:
        job.until(lambda: job.status.get("completionTime") and not job.running_pods, "the job's end", 120)
        assert job.status["failures"] == 0, job.explain()
        return job


def test_a_faulty_machine_is_replaced_and_the_weights_are_an_undisturbed_runs(tmp_path):
    status = run(tmp_path, "worker-1", minNodes=2, maxNodes=2).status
    assert [entry["verdict"] for entry in status["history"]] == [*["StepRepeated"] * 2, "NodeFaulty", "Succeeded"]
    assert status["progress"]["lossHistory"]["losses"][-1] == status["progress"]["loss"] < 0
    assert [node.rpartition("-")[2] for node in status["faultyNodes"]] == ["1"]
    assert torch.load(tmp_path / "weight-0.pt").item() == -sum(range(1, 9))


def test_a_bad_batch_fails_the_job_which_saves_the_step_before(tmp_path):
    job = run(tmp_path, "batch", minNodes=2, maxNodes=2)
    assert "step 5 are NaN or infinite on rank 1, on two machines" in job.condition("Failed")["message"]
    saved = torch.load(job.status["checkpoint"]["path"])
    assert (saved["step"], saved["objects"]["model"]["weight"].item()) == (4, -sum(range(1, 5)))


def test_a_bad_batch_can_be_skipped(tmp_path):
    status = run(tmp_path, "batch", minNodes=2, maxNodes=2, failurePolicy={"onNotFinite": "SkipStep"}).status
    assert (status["skippedSteps"], status["faultyNodes"]) == ({"count": 1, "latest": [5]}, [])
    assert torch.load(tmp_path / "weight-0.pt").item() == 5 - sum(range(1, 9))
