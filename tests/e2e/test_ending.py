"""A job ends when it should, and says truthfully how."""

import signal

from elasticjob.controller.kube.client import path
from tests.e2e.cluster import WORKER_NODES, both_launchers, torchrun_only
from tests.e2e.probe_job import HEARTBEAT_TIMEOUT
from tests.support.jobs import promises


@both_launchers
def test_success_waits_for_rank_0_and_not_for_a_pending_pod_or_a_sidecar(cluster):
    cluster.lend(WORKER_NODES[0], room=False)
    job = cluster.run(sidecar=True)
    members = job.until_training(2)
    job.order("linger")
    job.order("finish")
    if cluster.managed:  # even if a node joins meanwhile
        job.until(lambda: "Finished" in str(job.status["workers"]), "the other rank to finish")
        cluster.lend(*WORKER_NODES)
        job.until(lambda: str(job.status["workers"]).count("Joined") == 2, "a third node to join")
    job.holds(lambda: job.status["nodes"] == 2, "rank 0 to be left alone", HEARTBEAT_TIMEOUT + 2)
    assert (job.status["state"], job.status["round"]) == ("Running", 1)

    (job.folder / "linger").unlink()
    job.until_condition("Succeeded")
    cluster.lend(*WORKER_NODES)
    job.until(lambda: set(job.children("pods")) == set(members), "the pending pod and etcd to go")
    job.until(lambda: not any(map(cluster.processes, members)), "the sidecars to be stopped")
    assert not job.children("services")
    assert not job.children("secrets")
    assert job.pods_that_started() == set(members)
    assert job.counters() == {"failures": 0, "evictions": 0}
    assert job.status["completionTime"]

    job.edit(ttlSecondsAfterFinished=0)
    job.until(lambda: cluster.api.get(job.path) is None and not job.children("pods"), "the TTL to delete it all")


def test_a_foreground_deletion_waits_for_the_last_pod_and_replaces_none(cluster):
    job = cluster.run(minNodes=1, maxNodes=1)
    (last,) = job.until_training(1)
    where = path("pods", job.namespace, last)
    cluster.api.patch(where, {"metadata": {"finalizers": ["example.com/still-saving"]}})
    try:
        cluster.api.send("DELETE", job.path, {"propagationPolicy": "Foreground"})
        job.until(lambda: set(job.children("pods")) == {last}, "etcd to go")
        job.holds(lambda: cluster.api.get(job.path) and set(job.children("pods")) == {last}, "the job to wait", 2)
    finally:
        cluster.api.patch(where, {"metadata": {"finalizers": None}})
    job.until(lambda: cluster.api.get(job.path) is None, "the job to go")


@torchrun_only
def test_a_script_that_always_raises_fails_after_its_retries_with_the_cause(cluster):
    job = cluster.run(minNodes=2, maxNodes=2, failurePolicy={"backoffLimit": 2}, warm=True)
    job.order("raise")
    failure = promises.fails_after_three_rounds(job)
    job.until(lambda: not any(map(cluster.processes, job.children("pods"))), "every process to stop")
    assert "ValueError: the loss is NaN" in job.log(failure["podName"])


@both_launchers
def test_a_container_that_is_killed_again_and_again_is_counted(cluster):
    job = cluster.run(minNodes=1, maxNodes=1, failurePolicy={"backoffLimit": 1})
    for round_ in range(2):
        (pod,) = job.until_training(1, after_round=round_)
        cluster.signal(pod, signal.SIGKILL)
    failed = job.until_condition("Failed", reason="BackoffLimitExceeded")
    assert "exit code 137 (killed)" in failed["message"]
    assert job.counters() == {"failures": 2, "evictions": 0}


@torchrun_only
def test_peers_that_die_with_a_lost_node_are_not_counted(cluster):
    job = cluster.run(minNodes=2, maxNodes=2, command=["torchrun", "--max-restarts=0", "{script}"], gloo=True)
    victim, _ = job.until_training(2)
    cluster.delete_pod(job, victim, grace=0)
    cluster.signal(victim, signal.SIGKILL)
    job.until_training(2, after_round=1)
    assert job.counters() == {"failures": 0, "evictions": 0}
