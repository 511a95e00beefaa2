"""What holds for both launchers. Managed jobs are tested for it on local processes, and Torchrun's on the cluster."""

from tests.support.jobs.probed import timestamp


def fails_after_three_rounds(job):
    """For a probe that always raises, with a backoffLimit of 2. Returns its last failure."""
    job.until_condition("Running", "False", reason="BackingOff")
    failed = job.until_condition("Failed", reason="BackoffLimitExceeded")

    status = job.status
    failure, history = status["lastFailure"], status["history"]
    assert "ValueError: the loss is NaN" in failed["message"]
    assert (status["failures"], failure["rank"], failure["exitCode"]) == (3, 0, 1)
    assert [entry["verdict"] for entry in history] == ["WorkerFailed"] * 3
    assert timestamp(history[2]["startTime"]) - timestamp(history[1]["endTime"]) >= 5
    assert job.condition("Stalled")["status"] == "True"
    return failure


def resumes_with_its_counters(job, has_no_pod):
    """For a job of one node."""
    (pod,) = job.until_training(1)
    job.order(f"raise-{pod}")
    job.until_training(1, after_round=1)
    before = job.status

    job.edit(suspend=True)
    job.until_condition("Suspended")
    job.until(has_no_pod, "every pod to go")
    job.edit(suspend=False)
    assert job.until_training(1) != [pod]
    after = job.status
    assert (after["failures"], after["round"], after["startTime"]) == (1, before["round"] + 1, before["startTime"])
    job.finish()
