"""Our side of the contract with Kueue. The test writes what Kueue would write."""

import pytest

from elasticjob.controller.kube.client import path
from tests.integration.controller.scheduling import kinds
from tests.integration.controller.scheduling.kueue import KUEUE, SPOT, Queue, install
from tests.support.api import Job, manifest


class QueuedJob(Job):
    def __init__(self, api, namespace, name="job", labels=None, annotations=None, **spec):
        body = manifest(name, **spec)
        body["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "research"} | (labels or {})
        body["metadata"]["annotations"] = annotations or {}
        super().__init__(api, namespace, body)
        self.queue = Queue(self)


@pytest.fixture
def kueue(api):
    install(api)


def test_a_missing_crd_stalls_only_the_queued_job_and_only_until_it_is_installed(api, namespace):
    api.kubectl("delete", "crd", "workloads.kueue.x-k8s.io", "--ignore-not-found")
    job = QueuedJob(api, namespace)
    assert KUEUE in job.until_condition("Stalled", reason="QueueUnavailable")["message"]
    Job(api, namespace, manifest("other")).until_it_has_pods(3)
    install(api)
    job.until_condition("Admitted", "False", "Queued")
    assert (len(job.queue.until_workloads(1)), job.children("pods"), job.status["state"]) == (1, {}, "Queued")


@pytest.mark.parametrize("verb", ["watch", "create"])
def test_a_missing_right_is_named(api, namespace, kueue, verb):
    with kinds.forbidden(api, "workloads", verb):
        job = QueuedJob(api, namespace)
        job.until(lambda: f'cannot {verb} resource "workloads"' in job.condition("Stalled").get("message", ""), "why")
    job.queue.until_workloads(1)


def test_a_new_job_without_a_label_goes_to_the_default_queue(api, kueue):
    kinds.install(api, KUEUE, "LocalQueue", "localqueues")
    queue = {"apiVersion": KUEUE, "kind": "LocalQueue", "metadata": {"name": "default"}}
    api.send("POST", path("localqueues", namespace := api.create_namespace(), version=KUEUE), queue)
    job = Job(api, namespace, manifest())
    (minimum,) = Queue(job).until_workloads(1)
    assert (minimum["spec"]["queueName"], job.children("pods")) == ("default", {})
    Queue(job).admit(0)
    job.until_it_has_pods(2)


def test_every_workload_asks_for_the_topology_and_has_the_provisioning_annotations(api, namespace, kueue):
    template, wanted = manifest()["spec"]["template"], {"provreq.kueue.x-k8s.io/maxRunDurationSeconds": "600"}
    levels = {f"kueue.x-k8s.io/podset-{kind}-topology": kind for kind in ("preferred", "required")}
    template["metadata"] = {"annotations": levels}
    job = QueuedJob(api, namespace, annotations=wanted | {"note": "mine"}, template=template)
    job.queue.until_workloads(1)
    job.queue.admit(0)
    for body in job.queue.until_workloads(2):
        assert body["metadata"]["annotations"] == wanted
        assert body["spec"]["podSets"][0]["topologyRequest"] == {"required": "required"}


def test_pods_follow_their_workloads_from_admission_to_the_end(api, namespace, kueue):
    job = QueuedJob(api, namespace, maxNodes=4, labels={"kueue.x-k8s.io/max-exec-time-seconds": "600"})
    (minimum,) = (body["spec"] for body in job.queue.until_workloads(1))
    assert [(pod_set["name"], pod_set["count"]) for pod_set in minimum["podSets"]] == [("worker", 2), ("rendezvous", 1)]
    assert (minimum["queueName"], minimum["priority"], minimum["maximumExecutionTimeSeconds"]) == ("research", 0, 600)
    job.queue.answer(0, "insufficient quota for cpu", QuotaReserved=False)
    job.until(lambda: "insufficient quota for cpu" in job.condition("Admitted")["message"], "Kueue's reason")
    check = {"name": "machines", "state": "Pending", "message": "Being bought."}
    job.queue.answer(0, status={"admissionChecks": [check]}, QuotaReserved=True)
    job.until(lambda: "machines is Pending. Being bought." in job.condition("Admitted")["message"], "the check")
    assert not job.children("pods")

    update = {"name": "worker", "annotations": {"bought": "yes"}, "nodeSelector": {"batch": "7"}}
    job.queue.admit(0, admissionChecks=[check | {"state": "Ready", "podSetUpdates": [update]}])
    first = job.until_it_has_pods(2)
    for pod in job.children("pods", "worker").values():
        assert (pod["spec"]["nodeSelector"], pod["metadata"]["annotations"]["bought"]) == ({"batch": "7"}, "yes")
    assert all(body["spec"]["priority"] < -(10**9) for body in job.queue.until_workloads(3)[1:])

    job.queue.admit(1, "spot", {"topologyAssignment": {}})
    (extra,) = job.until_it_has_pods(3) - first
    spec = job.children("pods")[extra]["spec"]
    assert (spec["nodeSelector"], SPOT in spec["tolerations"]) == ({"pool": "spot"}, True)
    assert spec["schedulingGates"] == [{"name": "kueue.x-k8s.io/topology"}]

    job.queue.answer(1, reason="Preempted", Evicted=True)
    job.until(lambda: job.queue.conditions(1).get("Requeued") == ("True", "Preempted"), "the quota to be given back")
    assert (job.until_it_has_pods(2), job.queue.conditions(1)["QuotaReserved"][0]) == (first, "False")
    assert "admission" not in job.queue.workloads()[1]["status"]

    job.queue.answer(0, reason="PodsReadyTimeout", Evicted=True)
    job.until(lambda: job.queue.conditions(0).get("Requeued") == ("False", "PodsReadyTimeout"), "the minimum's quota")
    assert (job.children("pods"), len(job.queue.until_workloads(1)), job.status["state"]) == ({}, 1, "Queued")
    assert (job.queue.conditions(0)["Admitted"][0], job.queue.conditions(0)["PodsReady"]) == (
        "False",
        ("False", "WaitForStart"),
    )

    job.queue.admit(0)
    job.until_it_has_pods(2)
    job.edit(minNodes=1, replicas=1, activeDeadlineSeconds=600)
    job.until(
        lambda: job.queue.workloads()[0]["status"].get("reclaimablePods") == [{"name": "worker", "count": 1}], "less"
    )
    job.edit(activeDeadlineSeconds=1)
    job.until(lambda: job.queue.conditions(0).get("Finished") == ("True", "Failed"), "the Workload to finish")
    assert "finalizers" not in job.queue.workloads()[0]["metadata"]


def test_the_priority_is_found_as_kueue_finds_it(api, namespace, kueue):
    api.kubectl("create", "priorityclass", "of-pods", "--value=7")
    by_pods = QueuedJob(api, namespace, "by-pods", pod={"priorityClassName": "of-pods"})
    labelled = QueuedJob(api, namespace, "labelled", {"kueue.x-k8s.io/priority-class": "urgent"})
    assert '"urgent" not found' in labelled.until_condition("Stalled")["message"]
    urgent = {"apiVersion": KUEUE, "kind": "WorkloadPriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    api.send("POST", f"/apis/{KUEUE}/workloadpriorityclasses", urgent)
    specs = [job.queue.until_workloads(1)[0]["spec"] for job in (by_pods, labelled)]
    found = [(spec["priority"], spec["priorityClassRef"]["kind"]) for spec in specs]
    assert found == [(7, "PriorityClass"), (9, "WorkloadPriorityClass")]


def test_a_label_that_is_only_on_the_pods_is_left_to_kueue(api, namespace, kueue):
    body = manifest()
    body["spec"]["template"]["metadata"] = {"labels": {"kueue.x-k8s.io/queue-name": "research"}}
    job = Job(api, namespace, body)
    job.until_it_has_pods(3)
    labels = [pod["metadata"]["labels"] for pod in job.children("pods", "worker").values()]
    assert {own["kueue.x-k8s.io/queue-name"] for own in labels} == {"research"}
    assert not api.get(path("workloads", namespace, version=KUEUE))["items"]
