"""A flipped bit, a failed node check and NaN are traced to their machine, by real agents under the real rules."""

import sys

import pytest
import torch

from tests.e2e.cluster import WORKER_NODES
from tests.e2e.probe_job import SPREAD
from tests.integration.rehearsal.test_not_finite import run
from tests.recipes.test_auto import LIGHTNING, TRAINER, verdicts
from tests.support import resizable
from tests.support.frameworks.same_run import assert_same_weights, observed, run_stock
from tests.support.jobs.local import local_job

# The flipped weight has no effect on the gradients. Its arguments are a folder and the faulty pod.
LIBRARY = """
import os, sys, torch, elasticjob
folder, fault = sys.argv[1:]
model = torch.nn.Linear(300, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
state = elasticjob.State(model=model, optimizer=optimizer, checkpoint_dir=f"{folder}/saved")

@elasticjob.run
def train(state):
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    while state.step < 8:
        optimizer.zero_grad()
        ddp(torch.full([300], 3.0)).sum().backward()
        optimizer.step()
        if state.step == 4 and os.environ["HOSTNAME"].endswith(fault):
            model.weight.data.view(torch.int32)[0, 17] ^= 1 << 20
        state.commit()

train(state)
torch.save(model.weight, f"{folder}/weight-{os.environ['RANK']}.pt")
"""
# Rank 0 flips its bit as the ranks agree to stop, and the others are slow to save.
FLIPS_AT_THE_STOP = """
import sys, time, torch, elasticjob
from elasticjob.training.groups import exchange
model = torch.nn.Linear(300, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
state = elasticjob.State(model=model, optimizer=optimizer, checkpoint_dir=f"{sys.argv[1]}/saved")
run, save = exchange.Exchange.run, torch.save

def run_and_flip(self, *messages):
    run(self, *messages)
    if self.is_stop_agreed and torch.distributed.get_rank():
        torch.save = lambda *arguments, **keywords: time.sleep(1) or save(*arguments, **keywords)
    elif self.is_stop_agreed:
        model.weight.data.view(torch.int32)[0, 17] |= 1

exchange.Exchange.run = run_and_flip

@elasticjob.run
def train(state):
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    while True:
        optimizer.zero_grad()
        ddp(torch.full([300], 3.0)).sum().backward()
        optimizer.step()
        state.commit()
        time.sleep(0.05)

train(state)
"""
WRONG_PRODUCTS = """
import os
if os.environ.get("HOSTNAME", "").endswith("worker-1"):
    import torch
    torch.Tensor.__matmul__ = lambda left, right: torch.matmul(left, right) + 1
"""


def drifts(job):
    return [(found["nodeName"].rpartition("-")[2], found["rank"]) for found in job.status["drifts"]]


def test_a_rank_with_a_flipped_bit_takes_the_majoritys_weights(tmp_path):
    job = run(tmp_path, "worker-0", LIBRARY, minNodes=3, maxNodes=3)
    assert (verdicts(job), drifts(job)) == (["RanksDrifted", "Succeeded"], [("0", 0)])
    assert all(torch.load(tmp_path / f"weight-{rank}.pt").unique().tolist() == [-24] for rank in range(3))


def test_two_ranks_that_differ_stop_and_save_neither(tmp_path):
    job = run(tmp_path, "worker-0", LIBRARY, minNodes=2, maxNodes=2)
    assert (job.condition("Failed")["reason"], list(tmp_path.glob("weight-*"))) == ("RanksDrifted", [])
    assert {torch.load(path)["step"] for path in (tmp_path / "saved").glob("*.pt")} == {0}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_a_framework_goes_on_from_the_majoritys_weights(tmp_path, script):
    command = [script, "flips_a_bit", "dropout"]
    words = [sys.executable, "-m", "torch.distributed.run", *command]
    variables = observed(tmp_path / "ours", SPOILED='[["flip", 0, 5, 1, 12]]')
    with local_job(tmp_path / "ours", variables, words, minNodes=3, maxNodes=3) as job:
        job.until(lambda: job.status.get("completionTime"), "the job's end", 400)
        assert (job.status["state"], job.status["resizeMode"]) == ("Succeeded", "SameRun"), job.explain()
    assert (drifts(job), job.status["failures"]) == ([("0", 0)], 0)
    run_stock(tmp_path / "stock", command, nodes=3)
    assert_same_weights(tmp_path / "ours", tmp_path / "stock", tolerance=1e-4)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["trainer", "lightning"])
def test_a_machine_that_spoils_its_reduced_gradients_is_left(tmp_path, script):
    words = [sys.executable, "-m", "torch.distributed.run", script, "flips_a_bit", "dropout"]
    variables = observed(tmp_path, SPOILED='[["scale", 0, 5, 0, 0]]')
    with local_job(tmp_path, variables, words, minNodes=2, maxNodes=3) as job:
        job.until(lambda: job.status.get("completionTime"), "the job's end", 400)
        assert (job.status["state"], job.status["resizeMode"]) == ("Succeeded", "SameRun"), job.explain()
    assert (drifts(job), len(job.status["faultyNodes"]), job.status["failures"]) == ([("0", 0)] * 2, 1, 0)


def test_a_suspension_does_not_save_a_drifted_ranks_weights(tmp_path):
    (script := tmp_path / "train.py").write_text(FLIPS_AT_THE_STOP)
    words = [sys.executable, "-m", "torch.distributed.run", str(script), str(tmp_path)]
    with local_job(tmp_path, {}, words, minNodes=3, maxNodes=3) as job:
        job.until(lambda: job.status.get("progress", {}).get("step"), "a step", 200)
        job.edit(suspend=True)
        job.until(lambda: not job.running_pods, "the pods to go", 200)
    last = torch.load(max((tmp_path / "saved").glob("*.pt")))
    assert last["objects"]["model"]["weight"].unique().tolist() == [-3 * last["step"]] != [0]


def test_a_node_that_multiplies_wrongly_never_joins(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_PRODUCTS)
    with local_job(tmp_path, {"PYTHONPATH": str(tmp_path)}, minNodes=2, maxNodes=2) as job:
        members = job.until_training(2)
        assert sorted(pod.rpartition("-")[2] for pod in members) == ["0", "2"]
        assert (job.status["round"], job.status["failures"], len(job.status["faultyNodes"])) == (1, 0, 1)
        assert "has multiplied two matrices wrongly" in job.events("NodeFaulty")[0]


def test_on_the_cluster_a_faulty_machine_gets_an_event_and_another_job_avoids_it(cluster):
    machine = WORKER_NODES[1]
    command = ["torchrun", "{script}", "--pause=0.1", f"--faulty={machine}"]
    job = cluster.run("first", command, script=resizable.__file__, pod={"affinity": SPREAD}, minNodes=2, maxNodes=3)
    job.until(lambda: job.status.get("faultyNodes") == [machine], "the verdict", 180)
    events = f"/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={machine},reason=NodeFaulty"
    job.until(lambda: cluster.api.get(events)["items"], "the machine's Event")
    assert not cluster.api.get(f"/api/v1/nodes/{machine}")["spec"].get("unschedulable")

    other = cluster.run("second", minNodes=2, maxNodes=2, pod={"affinity": None})
    other.until_training(2)
    for pod in other.children("pods", "worker").values():
        assert machine in str(pod["spec"]["affinity"]["nodeAffinity"])
        assert pod["spec"]["nodeName"] != machine
