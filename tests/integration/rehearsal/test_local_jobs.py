"""What the Managed launcher promises, as far as that needs no kubelet."""

import sys

from elasticjob.api.spec import FailurePolicy
from tests.support.jobs import promises
from tests.support.jobs.local import local_job

CLOCK_ERROR = """
import os, time
if os.environ["HOSTNAME"].endswith("-0"):
    true_time = time.time
    time.time = lambda: true_time() - 600
"""

UNWEIGHTED = """
import os, sys, time, torch, elasticjob
model = torch.nn.Linear(1, 1, bias=False).double()
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
state = elasticjob.State(model=model, optimizer=optimizer, checkpoint_dir=f"{sys.argv[1]}/saved")
sampler = elasticjob.Sampler(state, 2, global_batch_size=2, micro_batch_size=1, epochs=10**6)

@elasticjob.run
def train(state):
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    for batches in sampler.steps(sampler, ddp):
        optimizer.zero_grad()
        for _ in batches:
            ddp(torch.ones(1).double()).mean().backward()
        optimizer.step()
        state.commit()
        assert model.weight.item() == -state.step
        time.sleep(0.1)

train(state)
"""


def test_a_script_that_ignores_its_loss_weight_is_held_before_that_changes_a_step(tmp_path):
    (script := tmp_path / "train.py").write_text(UNWEIGHTED)
    with local_job(tmp_path, command=[sys.executable, str(script), str(tmp_path)], minNodes=1, maxNodes=2) as job:
        job.until(lambda: job.status["nodes"] == 2 and job.status["history"][-1].get("firstStepTime"), "a step")
        job.edit(replicas=1)
        assert "has not read loss_weight, which is 0.5" in job.until_condition("Resizable", status="False")["message"]
        job.until(lambda: job.status["nodes"] == 2 and job.status["history"][-1].get("firstStepTime"), "a step")
        assert (job.status["failures"], job.status["history"][-1].get("stepsLost", 0)) == (0, 0)


def test_spares_bounds_and_a_wrong_clock(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CLOCK_ERROR)
    with local_job(tmp_path, {"PYTHONPATH": str(tmp_path)}, minNodes=1, allowedNodes=[2], warmStart=False) as job:
        first, second = job.until_training(2)
        job.until(lambda: str(job.status["workers"]).count("Joined") == 3, "the spare")
        (spare,) = job.running_pods - {first, second}
        assert job.pods_that_started() == {first, second}

        job.make_room_for(2)
        job.delete_pod(second)
        assert job.until_training(2, after_round=1) == [first, spare]
        job.edit(max_nodes=1, allowed_nodes=None)
        assert job.until_training(1) == [first]
        assert (job.status["round"], job.counters()) == (3, {"failures": 0, "evictions": 0})


def test_verdicts_catch_a_hang_and_follow_the_rules(tmp_path):
    codes = {"Ignore": 75, "FailJob": 42}
    rules = [{"action": action, "onExitCodes": {"operator": "In", "values": [code]}} for action, code in codes.items()]
    with local_job(tmp_path, minNodes=2, maxNodes=2, failurePolicy={"rules": rules}) as job:
        first, second = job.until_training(2)
        job.order(f"raise-{second}", "75")
        job.until_training(2, after_round=1)
        assert job.status["failures"] == 0

        job.edit(failure_policy=FailurePolicy(rules=rules, progress_timeout_seconds=5))
        job.order("hang")
        job.until(lambda: job.status["failures"] == 1, "the hang to be counted")
        failure = job.status["lastFailure"]
        assert (failure["podName"], failure["rank"]) == (first, 0)
        assert "progressTimeoutSeconds (5). Rank 0 is at " in failure["message"]
        assert "scripts/probe.py:" in failure["message"]
        assert 'probe.py", line' in job.log(first).rpartition("stacks follow")[2]
        assert "in all_reduce" in job.log(second)

        job.until_training(2, after_round=2)
        job.order(f"raise-{second}", "42")
        assert "exit code 42" in job.until_condition("Failed", reason="FailurePolicyRule")["message"]


def test_a_script_that_always_raises_fails_after_its_retries_with_the_cause(tmp_path):
    (tmp_path / "raise").touch()
    with local_job(tmp_path, minNodes=2, maxNodes=2, failurePolicy={"backoffLimit": 2}) as job:
        failure = promises.fails_after_three_rounds(job)
        job.until(lambda: not job.running_pods, "every process to stop")
        assert "ValueError: the loss is NaN" in job.log(failure["podName"])


def test_a_suspended_job_has_no_pod_and_resumes_with_its_counters(tmp_path):
    with local_job(tmp_path, minNodes=1, maxNodes=1, warmStart=False) as job:
        promises.resumes_with_its_counters(job, lambda: not job.running_pods and "rendezvous" not in job.status)
