"""Jobs that compete for the same machines, on the real scheduler."""

import json

from elasticjob.controller.kube.client import path
from tests.e2e.cluster import WORKER_NODES, disruptive
from tests.support import resizable


def stand_in_gpus(cluster):
    """One on each worker node, of a kind that only this test knows. Returns how a job asks for one."""
    kind = f"example.com/{cluster.namespace}"
    for node in WORKER_NODES:
        where = f"/api/v1/nodes/{node}/status"
        cluster.api.patch(where, {"status": {"capacity": {kind: "1"}, "allocatable": {kind: "1"}}})
        cluster.undo.callback(
            cluster.api.patch, where, {"status": {"capacity": {kind: None}, "allocatable": {kind: None}}}
        )
    return {"container": {"resources": {"limits": {kind: 1}}}, "pod": {"affinity": {}}}


def set_condition(cluster, node, condition):
    patch = json.dumps({"status": {"conditions": [condition]}})
    cluster.api.kubectl("patch", "node", node, "--subresource=status", "--patch", patch)


@disruptive
def test_a_job_shrinks_to_its_minimum_for_another_a_taint_a_fault_and_a_drain_and_grows_back_with_its_state(cluster):
    shared = stand_in_gpus(cluster) | {"scheduling": {"surplusPriorityClassName": "elasticjob-surplus"}}
    command = ["torchrun", "{script}", "--pause=0.1"]  # it writes no checkpoint
    first = cluster.run("first", command, script=resizable.__file__, minNodes=2, **shared)
    first.until_training(3)
    minimum = {worker["name"] for worker in first.status["workers"] if not worker.get("surplus")}

    second, third = (cluster.run(name, minNodes=1, maxNodes=1, suspend=True, **shared) for name in ("second", "third"))
    second.edit(suspend=False)
    second.until_training(1)
    third.edit(suspend=False)
    assert "No preemption victims" in third.until_condition("Degraded", reason="Unschedulable")["message"]
    assert set(first.until_training(2)) == minimum
    third.delete()
    second.finish()
    *_, newcomer = first.until_training(3)

    node = first.node_of(newcomer)
    with cluster.tainted(node, "karpenter.sh/disrupted"):
        first.until(lambda: len(first.status["workers"]) == 4, "a replacement, which finds no room")
        assert newcomer in first.until_training(3)
    first.until(lambda: len(first.status["workers"]) == 3, "the replacement to go")
    with cluster.tainted(node, "ToBeDeletedByClusterAutoscaler"):
        assert set(first.until_training(2)) == minimum
        assert f"{node} is tainted with ToBeDeletedByClusterAutoscaler" in str(first.events("PodLost"))
    first.until_training(3)

    cluster.undo.callback(cluster.api.kubectl, "uncordon", node)
    fault = {"type": "GpuMemWatch", "status": "True"}
    cluster.undo.callback(set_condition, cluster, node, fault | {"status": "False"})
    set_condition(cluster, node, fault)
    cluster.api.kubectl("cordon", node)
    assert set(first.until_training(2)) == minimum
    assert f"{node} is cordoned with the condition GpuMemWatch" in str(first.events("PodLost"))
    set_condition(cluster, node, fault | {"status": "False"})
    cluster.api.kubectl("uncordon", node)
    first.until_training(3)

    workers = "--selector=elasticjob.dev/job-name=first,elasticjob.dev/role=worker"
    cluster.api.kubectl("create", "pdb", "first", "-n", cluster.namespace, "--max-unavailable=1", workers)
    cluster.api.kubectl("drain", node, "--delete-emptydir-data")
    assert set(first.until_training(2)) == minimum
    first.finish()

    history = first.status["history"]
    assert [entry["cause"] for entry in history] == ["Started", *["PodLost", "NodeJoined"] * 3, "PodLost"]
    assert not any(entry.get("stepsLost") for entry in history)
    assert [len({step.pid for step in first.steps(pod)}) for pod in minimum] == [1, 1]
    assert first.counters() == {"failures": 0, "evictions": 0}
    resizable.assert_undisturbed(first.folder / "result-0.pt")


def test_two_jobs_that_each_hold_part_of_their_minimum_both_get_to_train(cluster):
    gang = stand_in_gpus(cluster) | {"minNodes": 3, "scheduling": {"gangTimeoutSeconds": 3}}
    cluster.lend(*WORKER_NODES[1:], room=False)
    first = cluster.run("first", **gang | {"scheduling": {}})
    first.until(lambda: "nodeName" in str(first.status.get("workers")), "one of its pods to be placed")
    # The second job's pods may use the other nodes, and take them.
    second = cluster.run("second", **gang | {"scheduling": {}, "pod": {"affinity": {}, "nodeSelector": {}}})
    second.until(lambda: str(second.status.get("workers")).count("nodeName") == 2, "the deadlock")
    cluster.lend(*WORKER_NODES)

    for job in (first, second):
        job.order("finish")
        job.edit(scheduling=gang["scheduling"])
    for job in (first, second):
        job.until_condition("Succeeded", timeout=180)
        assert (job.status["round"], job.counters()) == (1, {"failures": 0, "evictions": 0})
    assert first.events("GangTimeout") + second.events("GangTimeout")


def test_an_autoscaler_drives_replicas_and_the_pods_keep_their_scheduler_and_queue(cluster):
    job = cluster.run(minNodes=1, maxNodes=4, replicas=1, suspend=True, pod={"schedulerName": "another"})
    job.edit(template={"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "research"}}}, suspend=False)
    # The cluster has no metrics, but an autoscaler also moves a job into its own bounds.
    target = {"apiVersion": "elasticjob.dev/v1alpha1", "kind": "ElasticJob", "name": job.name}
    autoscaler = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "job"}}
    autoscaler["spec"] = {"scaleTargetRef": target, "minReplicas": 3, "maxReplicas": 4}
    cluster.api.kubectl("apply", "-n", job.namespace, "-f", "-", stdin=json.dumps(autoscaler))
    for name in job.until_it_has_pods(3):
        pod = cluster.api.get(path("pods", job.namespace, name))
        assert (pod["spec"]["schedulerName"], pod["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]) == (
            "another",
            "research",
        )
