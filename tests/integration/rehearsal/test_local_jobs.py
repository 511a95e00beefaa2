"""What the Managed launcher promises, as far as that needs no kubelet."""

from elasticjob.api.spec import FailurePolicy
from tests.support.jobs.local import local_job
from tests.support.jobs.probed import timestamp

CLOCK_ERROR = """
import os, time
if os.environ["HOSTNAME"].endswith("-0"):
    true_time = time.time
    time.time = lambda: true_time() - 600
"""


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
        job.until_condition("Running", "False", reason="BackingOff")
        failed = job.until_condition("Failed", reason="BackoffLimitExceeded")

        status = job.status
        failure, history = status["lastFailure"], status["history"]
        assert "ValueError: the loss is NaN" in failed["message"]
        assert (status["failures"], failure["rank"], failure["exitCode"]) == (3, 0, 1)
        assert [entry["verdict"] for entry in history] == ["WorkerFailed"] * 3
        assert timestamp(history[2]["startTime"]) - timestamp(history[1]["endTime"]) >= 5
        assert job.condition("Stalled")["status"] == "True"
        job.until(lambda: not job.running_pods, "every process to stop")
        assert "ValueError: the loss is NaN" in job.log(failure["podName"])


def test_a_suspended_job_has_no_pod_and_resumes_with_its_counters(tmp_path):
    with local_job(tmp_path, minNodes=1, maxNodes=1, warmStart=False) as job:
        (pod,) = job.until_training(1)
        job.order(f"raise-{pod}")
        job.until_training(1, after_round=1)
        before = job.status

        job.edit(suspend=True)
        job.until_condition("Suspended")
        job.until(lambda: not job.running_pods and "rendezvous" not in job.status, "every pod to go")
        job.edit(suspend=False)
        assert job.until_training(1) != [pod]
        after = job.status
        assert (after["failures"], after["round"], after["startTime"]) == (1, before["round"] + 1, before["startTime"])
        job.finish()
