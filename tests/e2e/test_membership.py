"""Nodes come and go, and training goes on."""

import signal
import time
from contextlib import ExitStack

from tests.e2e.cluster import WORKER_NODES, both_launchers, disruptive, torchrun_only
from tests.e2e.probe_job import HEARTBEAT_TIMEOUT
from tests.support.jobs import promises

NOTHING_COUNTED = {"failures": 0, "evictions": 0}


@both_launchers
def test_a_deleted_drained_or_killed_pod_is_replaced_and_its_peers_stay(cluster):
    job = cluster.run(warm=True)
    members = job.until_training(3)

    def kill(job, pod):  # its peers crash on the broken connection
        cluster.delete_pod(job, pod, grace=0)
        cluster.signal(pod, signal.SIGKILL)

    for remove, rank in ((cluster.delete_pod, 0), (cluster.evict_pod, 1), (kill, 2)):
        before, victim = job.status["round"], members.pop(rank)
        remove(job, victim)
        survivors, members = members, job.until_training(3, after_round=before)
        assert set(survivors) < set(members)
        assert victim not in members
        assert job.counters() == NOTHING_COUNTED


@disruptive
def test_a_cut_node_is_evicted_and_the_survivors_resume_without_a_replacement(cluster):
    """Both jobs lose their rank 0. For that, the Managed job starts alone on the machine of the other's."""
    torchrun = cluster.run(namespace=cluster.new_namespace(), launcher="Torchrun", gloo=True)
    members = {torchrun: torchrun.until_training(3)}
    node = torchrun.node_of(members[torchrun][0])
    cluster.lend(*set(WORKER_NODES) - {node}, room=False)
    jobs = (managed := cluster.run(minNodes=1, gloo=True)), torchrun
    managed.until_training(1)
    cluster.lend(*WORKER_NODES)
    members[managed], rounds = managed.until_training(3), managed.status["round"]
    assert managed.node_of(members[managed][0]) == node
    victims = {job: next(pod for pod in members[job] if job.node_of(pod) == node) for job in jobs}
    survivors = {job: set(members[job]) - {victims[job]} for job in jobs}

    with ExitStack() as slow_kubelet:
        with cluster.cut(node):
            for job, victim in victims.items():
                job.until(lambda job=job: job.status["evictions"] == 1, "the eviction")
                assert job.children("pods")[victim]["status"]["phase"] == "Running"
            for job, victim in victims.items():
                assert set(job.until_training(2)) == survivors[job]
                (event,) = job.events("NodeEvicted")
                assert victim in event["message"]
                assert node in event["message"]
                assert job.condition("Degraded")["reason"] == "Unschedulable"
            # Stock torchrun races its kubelet to rejoin, and hangs its peers if it is stopped halfway. Let it win.
            slow_kubelet.enter_context(cluster.kubelet_frozen(node))
            steps = len(torchrun.steps(victims[torchrun]))
        torchrun.until(lambda: len(torchrun.steps(victims[torchrun])) > steps + 1, "the evicted node to train again")
        assert torchrun.status["nodes"] == 2

    for job, victim in victims.items():
        job.until(lambda job=job, victim=victim: victim not in job.children("pods"), "the evicted pod to go")
        assert survivors[job] < set(job.until_training(3))
        assert job.counters() == {"failures": 0, "evictions": 1}
    # The node that came back has disturbed nothing.
    assert [entry["cause"] for entry in managed.status["history"][rounds:]] == ["NodeEvicted", "NodeJoined"]


@both_launchers
def test_the_job_follows_the_room_that_the_cluster_has(cluster):
    cluster.lend(WORKER_NODES[0], room=False)
    job = cluster.run()
    stays, leaves = job.until_training(2)
    degraded = job.until_condition("Degraded", reason="Unschedulable")
    assert "nodes are available" in degraded["message"]

    node = job.node_of(leaves)
    cluster.lend(node, room=False)
    cluster.evict_pod(job, leaves)
    paused = job.until_condition("Running", "False", reason="BelowMinNodes")
    assert "1 of the 2 nodes needed" in paused["message"]
    assert job.status["nodes"] == 0
    job.holds(lambda: stays in job.children("pods"), "the survivor to wait", HEARTBEAT_TIMEOUT + 1)

    cluster.lend(*WORKER_NODES)
    assert stays in job.until_training(3)
    job.until_condition("Degraded", "False")
    assert job.counters() == NOTHING_COUNTED


@both_launchers
def test_kubectl_scale_costs_one_round_each_way(cluster):
    job = cluster.run(minNodes=1, replicas=1)
    job.until_training(1)
    for round_, replicas in ((2, 3), (3, 2)):
        cluster.api.kubectl("scale", "-n", job.namespace, "ej/job", f"--replicas={replicas}")
        job.until_training(replicas)
        assert job.status["round"] == round_
    job.until(lambda: len(job.children("pods", "worker")) == 2, "the surplus pod to go")
    assert [entry["cause"] for entry in job.status["history"]] == ["Started", "NodeJoined", "ScaledDown"]
    assert job.counters() == NOTHING_COUNTED


@both_launchers
def test_a_pod_that_is_slow_to_start_holds_nobody_up_and_is_not_evicted(cluster):
    # An init container stands in for a long image pull: in both, the trainer's container is still waiting.
    gate = "case $HOSTNAME in *-0) ;; *) until [ -e /shared/pulled ]; do sleep 0.2; done ;; esac"
    init = {
        "name": "pull",
        "image": cluster.trainer_image,
        "command": ["sh", "-c", gate],
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }
    job = cluster.run(minNodes=1, maxNodes=2, pod={"initContainers": [init]}, failurePolicy={"joinTimeoutSeconds": 30})
    (first,) = job.until_training(1)
    pods = set(job.children("pods"))

    job.holds(lambda: job.status["nodes"] == 1, "training to go on", HEARTBEAT_TIMEOUT + 1)
    assert job.steps(first)[-1].time > time.time() - HEARTBEAT_TIMEOUT
    job.order("pulled")
    job.until_training(2)
    assert set(job.children("pods")) == pods
    assert job.counters() == NOTHING_COUNTED


@torchrun_only
def test_suspend_removes_every_pod_and_the_job_resumes_with_its_counters(cluster):
    job = cluster.run(minNodes=1, maxNodes=1)
    promises.resumes_with_its_counters(job, lambda: not job.children("pods"))
